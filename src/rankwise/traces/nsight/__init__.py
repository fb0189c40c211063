"""Reads the SQLite exports of NVIDIA's Nsight Systems.

One export holds every process that ran under one `nsys`, and does not say which rank each is. So `survey` first lists
each file's processes, `place` reads where it was recorded, and `numbering` and `launches` give the ranks. `reader`
then reads one process at a time, through `spans`. `nvtx`, `payloads` and `nccl` make sense of the ranges, and `gaps`
says what is missing. `database` opens a file, and `copies` makes an export where the file is not a plain local one.
"""
