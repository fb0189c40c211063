"""Reads the JSON of PyTorch's profiler, Kineto."""
