"""Pure LazyFrame functions. Each public one has a twin macro in `sql/`."""
