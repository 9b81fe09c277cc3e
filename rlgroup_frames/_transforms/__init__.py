"""Pure LazyFrame functions. Each public one has a SQL macro of the same name in `sql/`."""
