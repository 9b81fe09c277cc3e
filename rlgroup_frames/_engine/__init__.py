"""Compute and cache the declared tables, partition by partition."""
