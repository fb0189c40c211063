"""The files other than traces. Whatever a recorded job imports from here needs only the standard library."""
