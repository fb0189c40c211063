"""Finds the files that a user has named, here or at a URL, and reads them in local worker processes."""
