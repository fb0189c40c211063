"""Work across ranks, which sees only their summaries."""
