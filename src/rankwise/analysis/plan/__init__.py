"""Predicts changes that rearrange a job's graph: more ranks, other buckets, another pipeline schedule.

The replay's graph has a node for every stretch of every rank, and no notion of a micro-batch. So it is first folded
into one short program for each pipeline stage (`folding`, with `reading`). A plan edits those programs (`passes`,
`gradients`, `layers`, `replicas`, `transfers`), and `timing` runs them as the replay runs the graph. `model` puts
that together, and `planner` adds the range.

tests/analysis/plan/test_timing_example.py works through a small example.
"""
