"""Columns to rank summaries, summaries to a matched job, and the job to findings."""
