"""The store: parsed logs as immutable Parquet files ("parts"), and a manifest that lists them."""
