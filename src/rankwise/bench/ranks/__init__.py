"""What the benchmark's ranks run."""
