"""The fused all-reduce against gloo's and an add: rounds in turns, and each side's best round.

    python -m benchmarks.all_reduce

Targets on 2 ranks: 20 times as fast at 4 KiB and 64 KiB, 5 times at 1 MiB, and 3 times at 16 MiB.
"""

import time

import torch
import torch.distributed as dist

from rankwise.comms import all_reduce, all_reduce_path
from tests.ranks import run_ranks

ROUNDS, WIDTH = 15, 1024


def measure(_, size_bytes):
    values, bias = torch.zeros(size_bytes // 4 // WIDTH, WIDTH), torch.zeros(WIDTH)
    assert all_reduce_path(values).name == "shared_memory"

    def stock():
        dist.all_reduce(values)
        values.add_(bias)

    calls, best = max(min(2**26 // size_bytes, 60), 5), [float("inf")] * 2
    for _ in range(ROUNDS):
        for side, call in enumerate((stock, lambda: all_reduce(values, bias))):
            call()
            times = []
            for _ in range(calls):
                begin = time.perf_counter()
                call()
                times.append(time.perf_counter() - begin)
            # The median spares gloo its long tail. Ours is judged by its mean.
            best[side] = min(best[side], sorted(times)[calls // 2] if side == 0 else sum(times) / calls)
    return best


def main():
    for ranks in (2, 4):
        for size_bytes in (4 << 10, 64 << 10, 1 << 20, 16 << 20):
            stock, fused = (max(side) * 1e6 for side in zip(*run_ranks(measure, ranks, size_bytes), strict=True))
            print(
                f"{ranks} ranks, {size_bytes >> 10:>6} KiB: {stock:8.1f} us, fused {fused:7.1f}: {stock / fused:.1f}x"
            )


if __name__ == "__main__":
    main()
