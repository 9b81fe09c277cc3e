"""The viewer's queries. They run in DuckDB, with every value as a bound parameter."""
