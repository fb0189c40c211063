"""From the matched job to claims about it."""
