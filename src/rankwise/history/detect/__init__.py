"""Tells real changes from noise: along a branch, or between two sides."""
