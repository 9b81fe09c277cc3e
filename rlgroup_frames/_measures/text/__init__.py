"""Phrases, and how siblings compare. Plain functions on text and arrays."""
