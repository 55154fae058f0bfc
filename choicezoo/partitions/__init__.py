"""Out-of-core point estimation from Parquet files that do not fit in memory together."""
