"""Work across ranks, which sees only their summaries.

In the order that the data passes:

- `window` lines up the ranks' steps, and puts their parts in one table.
- `matching` joins the parts into collectives, with the help of `channels`, `membership` and `clocks`.
- `collectives` splits each part into wait and transfer.
- `assembly` joins the ranks' graphs into the `Job` that `model` defines.
- `layout` and `purposes` infer the pipeline's stages, the ranks' roles and what the groups are for.
- `unrecorded_waits` and `absent_ranks` find the waits that matching cannot see.
- `step_kinds` and `step_sets` choose the steps to measure.
- `replay` gives a change's gain, and `blame` follows each wait back to its cause.
"""
