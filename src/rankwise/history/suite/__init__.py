"""Runs a matrix of benchmarks, and stores what they give."""
