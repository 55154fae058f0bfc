"""Text and HTML summaries for terminals and notebooks, and HTML tables shared with the report."""
