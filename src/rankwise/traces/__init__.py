"""Profiler files to columns. Only this package knows how Kineto spells things."""
