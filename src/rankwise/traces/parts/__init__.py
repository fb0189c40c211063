"""Finds a rank's parts in collectives, from the events that PyTorch and its backends leave in any profiler's trace."""
