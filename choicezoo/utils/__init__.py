"""General utilities with no knowledge of choice models: types, threads, executors and files."""
