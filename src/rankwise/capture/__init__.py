"""Runs inside a job: the profiler, the ids of collectives and their recorder. It needs torch and nothing else."""
