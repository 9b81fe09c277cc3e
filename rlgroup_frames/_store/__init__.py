"""What the logs say, parsed once and kept as immutable Parquet parts under a manifest."""
