"""A run over time: its series, the trainer's curves, abrupt shifts and their causes."""
