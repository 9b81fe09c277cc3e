"""Functions on text and arrays: find phrases, and compare siblings."""
