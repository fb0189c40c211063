"""Runs inside a job: the profiler, the ids of collectives and their recorder.

It needs torch and nothing else, and it must run on Python 3.10, as must whatever it imports.
"""
