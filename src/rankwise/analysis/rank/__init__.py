"""Work that needs one trace alone. It runs in a worker and ends in a `RankSummary`."""
