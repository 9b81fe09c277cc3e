"""A run over time: its metrics by step, their abrupt shifts, and the causes of those."""
