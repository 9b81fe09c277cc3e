"""Builds one ranked list of leads for each run, from the checks and the general questions."""
