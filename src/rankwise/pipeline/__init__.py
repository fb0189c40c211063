"""Runs an analysis: finds the files, reads them in workers, and sorts them into jobs."""
