"""Named behaviors: well-known ways in which a policy gets around its task."""
