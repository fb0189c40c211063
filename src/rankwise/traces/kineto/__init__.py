"""Reads the JSON of PyTorch's profiler, Kineto.

`reader` drives the rest. `splitter` cuts the text into batches of `events`, and `repair` mends those that are not valid
JSON. `times`, `inputs`, `memory` and `header` each read one thing.
"""
