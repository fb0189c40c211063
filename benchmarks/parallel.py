"""On 2 gloo ranks: reductions over a sharded dimension beside PyTorch's, and apply_replicate beside DDP.

    python -m benchmarks.parallel

Targets: each reduction is 3 times as fast as PyTorch's, and apply_replicate takes at most 1.2 times DDP's time.
"""

import time
from contextlib import nullcontext
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.tensor import Shard, distribute_tensor

from rankwise.parallel import apply_replicate, sharding_rules
from tests.ranks import run_ranks


def in_turns(contenders, rounds=10, calls=10):
    """Each is a function and a context. Returns their median times in ms."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (function, context) in contenders.items():
            with context():
                function()
                for _ in range(calls):
                    dist.barrier()
                    began = time.perf_counter()
                    function()
                    times[name].append(1000 * (time.perf_counter() - began))
    return {name: median(own) for name, own in times.items()}


def reductions(_):
    mesh, lines = dist.init_device_mesh("cpu", (2,)), []
    x = distribute_tensor(torch.randn(4096, 1024) + 1000, mesh, [Shard(0)])
    for call in ("x.std()", "x.var()", "x.std(0)", "x.norm()", "x.norm(dim=0)"):
        function = eval(f"lambda x: {call}")
        whole = lambda function=function: function(x).full_tensor() + 0  # noqa: E731
        times = in_turns({"ours": (whole, sharding_rules), "stock": (whole, nullcontext)})
        with sharding_rules():
            found = whole()
        errors = [(each / function(x.full_tensor().double()) - 1).abs().max() for each in (found, whole())]
        ratio = times["stock"] / times["ours"]
        lines.append(
            f"{call}: {times['ours']:.2f} ms, {ratio:.1f}x stock; error {errors[0]:.0e}, stock's {errors[1]:.0e}"
        )
    return lines


def steps(_):
    mesh, x = dist.init_device_mesh("cpu", (2,)), torch.randn(64, 256)

    def per_block(model):
        for each in (*model, model):
            replicate(each, mesh=mesh)
        return model

    def stepper(wrap, optimises):
        model = wrap(
            nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)) for _ in range(12)))
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            if optimises:
                optimizer.step()

        return step, nullcontext

    ways = {
        "DDP": nn.parallel.DistributedDataParallel,
        "apply_replicate": lambda model: apply_replicate(model, mesh),
        "per-block replicate": per_block,
    }
    lines = []
    for optimises in (False, True):
        times = in_turns({name: stepper(wrap, optimises) for name, wrap in ways.items()})
        figures = ", ".join(f"{name} {own:.1f} ms ({own / times['DDP']:.2f})" for name, own in times.items())
        lines.append(f"{'with SGD' if optimises else 'forward and backward'}: {figures}")
    return lines


if __name__ == "__main__":
    for part in (reductions, steps):
        print(*run_ranks(part, 2)[0], sep="\n")
