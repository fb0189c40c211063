"""Profiler files to columns.

`readers` lists the formats, each of which has a folder here. The modules beside it hold what all formats share: the
columns, sorting and linking events, finding the parts in collectives, and what the names of PyTorch's operators and
kernels mean.
"""
