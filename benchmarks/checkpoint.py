"""Saves and loads 256 MB in one process, beside torch.distributed.checkpoint. Both sync to disk; loads are warm.

    python -m benchmarks.checkpoint

Targets: a verified load is twice as fast as PyTorch's, and a save takes at most 1.15 times as long.
"""

import tempfile
import time
import warnings
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

from rankwise import checkpoint

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for tensors in (4, 64):
        state = {f"w{at}": torch.randn(65536 // tensors, 1024) for at in range(tensors)}
        with tempfile.TemporaryDirectory() as folder:
            for verb in ("save", "load"):
                times = [[], []]
                for _ in range(7):
                    began = time.perf_counter()
                    getattr(checkpoint, verb)(state, f"{folder}/ours")
                    times[0].append((middle := time.perf_counter()) - began)
                    getattr(dcp, verb)(state, checkpoint_id=f"{folder}/stock")
                    times[1].append(time.perf_counter() - middle)
                ours, stock = map(median, times)
                print(f"{tensors} tensors, {verb}: {1000 * ours:.0f} ms, {stock / ours:.2f} times as fast as PyTorch")
