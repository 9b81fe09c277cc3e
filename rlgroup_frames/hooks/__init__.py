"""Code that runs inside a trainer. It imports little, and only appends logs."""
