"""ParallelExecutor with 2 workers, beside the module on one thread and on 2 intra-op threads.

    python -m benchmarks.graph

Targets: 1.5 times as fast as one thread on a wide graph, and 0.91 times on a tiny one.
"""

import time
from statistics import median

import torch
from torch import nn

from rankwise.graph import ParallelExecutor


class Towers(nn.Module):
    def __init__(self, width, towers=8, depth=4):
        super().__init__()
        layers = [[each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())] for _ in range(towers)]
        self.towers = nn.ModuleList(nn.Sequential(*own) for own in layers)

    def forward(self, x):
        return sum(tower(x) for tower in self.towers)


def main():
    torch.set_grad_enabled(False)
    for width, towers, depth in ((8, 2, 1), (32, 8, 4), (128, 8, 4), (256, 8, 4), (512, 8, 4)):
        model, x = Towers(width, towers, depth).eval(), torch.randn(width, width)
        executor = ParallelExecutor(model, (x,), workers=2)
        contenders = {"one thread": (model, 1), "2 intra-op threads": (model, 2), "2 workers": (executor, 1)}
        times = {name: [] for name in contenders}
        for _ in range(12):
            for name, (function, threads) in contenders.items():
                torch.set_num_threads(threads)
                time.sleep(0.02)  # for the other's threads to stop spinning
                ends = time.perf_counter() + 0.15
                while (began := time.perf_counter()) < ends:
                    function(x)
                    times[name].append(time.perf_counter() - began)
        serial, *others = (median(own) for own in times.values())
        gains = ", ".join(f"{name} {serial / own:.2f}x" for name, own in zip(list(times)[1:], others, strict=True))
        print(f"{towers} towers of {depth} x {width}: {1000 * serial:.3f} ms; {gains}; {executor.branches} branches")


if __name__ == "__main__":
    main()
