"""The viewer: pages over a whole store, served to this machine alone."""
