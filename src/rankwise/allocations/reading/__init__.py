"""Turns snapshots, traces and step records into histories of allocations."""
