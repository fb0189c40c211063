"""The collective benchmark: its plan, its results and their wording. `ranks` runs it, and alone needs torch."""
