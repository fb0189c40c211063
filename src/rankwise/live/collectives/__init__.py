"""Finds the late rank, and since when, from collective records alone."""
