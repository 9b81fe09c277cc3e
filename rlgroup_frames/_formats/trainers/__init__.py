"""A module for each trainer or evaluator whose own layout is known."""
