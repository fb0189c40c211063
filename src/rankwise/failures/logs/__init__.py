"""The line that explains a failed job."""
