"""The built-in measures, in a small file for each family."""
