"""What a running job writes, and what its launcher tells it.

The modules that a job imports need only the standard library. `log_reader` and `by_rank` run in rankwise's own process.
"""
