"""`make gpu-check`: tries every path of rankwise that needs a GPU, on one GPU and with no network.

With no GPU it rehearses the same steps on the CPU, at small sizes. docs/gpu-check.md says how to read its result.
"""
