"""Benchmark results as other tools write them, read into one kind of record."""
