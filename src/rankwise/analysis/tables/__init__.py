"""The figures behind the findings."""
