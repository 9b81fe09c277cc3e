"""What the viewer asks of a store. The queries run in DuckDB, and every value is bound."""
