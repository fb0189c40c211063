"""Records a small, real distributed job on the CPU, with or without a planted fault. Needs torch and Linux or macOS.

python examples/gloo_job.py OUT --fault data_loading --on 2
"""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass, fields
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule

FAULTS = ("none", "data_loading", "compute", "host", "gc", "checkpoint", "rotating_gc")


@dataclass(frozen=True)
class Recipe:
    layout: str = "ddp"  # ddp, fsdp, pipeline (two stages), or ring (each rank sends to the next)
    ranks: int = 4
    steps: int = 6
    fault: str = "none"
    on: int = 1  # the faulty rank; in a pipeline, --fault compute strikes that rank's whole stage
    delay_ms: float = 30.0
    # Each layer sleeps this long, as if waiting for an accelerator, so that ranks need not compete for cores.
    layer_ms: float = 8.0
    batch: int = 64
    width: int = 128
    seed: int = 0

    def stage(self, rank: int) -> int:
        return 2 * rank // self.ranks if self.layout == "pipeline" else 0

    def victims(self, step: int) -> list[int]:
        if self.fault == "rotating_gc":
            return [random.Random(self.seed).sample(range(self.ranks), self.ranks)[step % self.ranks]]
        if self.fault == "compute" and self.layout == "pipeline":
            return [rank for rank in range(self.ranks) if self.stage(rank) == self.stage(self.on)]
        return [self.on]


@torch.library.custom_op("example::attention", mutates_args=())
def attention(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


attention.register_autograd(lambda _, gradient: (gradient, None))


class Layer(nn.Module):
    def __init__(self, width: int, seconds: float) -> None:
        super().__init__()
        self.linear, self.seconds = nn.Linear(width, width), seconds

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return attention(self.linear(values), self.seconds).relu()


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, recipe: Recipe, seconds: float) -> None:
        self.shape, self.seconds = (recipe.batch, recipe.width), seconds

    def __iter__(self):
        while True:
            time.sleep(self.seconds)
            yield torch.randn(self.shape)


def pipeline_step(model: nn.Module, batch: torch.Tensor, rank: int, recipe: Recipe, replicas) -> None:
    """GPipe with two micro-batches."""
    peer, first = (rank + recipe.ranks // 2) % recipe.ranks, recipe.stage(rank) == 0
    passes = []
    for values in batch.chunk(2):
        if not first:
            dist.recv(values := torch.empty_like(values), peer)
            values.requires_grad_()
        passes.append((values, model(values)))
        if first:
            dist.send(passes[-1][1].detach(), peer)
    for values, output in passes:
        gradient = torch.ones_like(output)
        if first:
            dist.recv(gradient, peer)
        output.backward(gradient)
        if not first:
            dist.send(values.grad, peer)
    dist.all_reduce(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), group=replicas)
    dist.all_reduce(torch.ones(1))


def ring_step(model: nn.Module, batch: torch.Tensor, rank: int, recipe: Recipe) -> None:
    send = dist.P2POp(dist.isend, model(batch).detach(), (rank + 1) % recipe.ranks)
    recv = dist.P2POp(dist.irecv, torch.empty_like(batch), (rank - 1) % recipe.ranks)
    for request in dist.batch_isend_irecv([send, recv]):
        request.wait()


def build_model(recipe: Recipe, seconds: float) -> nn.Module:
    model = nn.Sequential(*(Layer(recipe.width, seconds) for _ in range(4)))
    if recipe.layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (recipe.ranks,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1) if recipe.layout == "ddp" else model


def train(rank: int, recipe: Recipe, folder: Path) -> None:
    def delay(fault: str, step: int = 0) -> float:
        return (
            recipe.delay_ms / 1000 * (recipe.fault.removeprefix("rotating_") == fault and rank in recipe.victims(step))
        )

    replicas = dist.new_subgroups(recipe.ranks // 2)[0] if recipe.layout == "pipeline" else None
    model = build_model(recipe, recipe.layer_ms / 1000 + delay("compute") / 4)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = iter(torch.utils.data.DataLoader(Batches(recipe, delay("data_loading")), batch_size=None))
    plan = schedule(wait=2, warmup=1, active=recipe.steps, repeat=1)
    # Shapes give gloo's sizes and peers. They also keep every tensor alive, which slows a job with large ones.
    shapes = recipe.batch * recipe.width < 100_000
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, record_shapes=shapes) as profiler:
        for step in range(recipe.steps + 3):
            batch = next(batches)
            for fault, name in (("gc", "gc.collect"), ("checkpoint", "save_checkpoint")):
                if seconds := delay(fault, step):
                    with record_function(name):
                        time.sleep(seconds)
            time.sleep(delay("host"))
            if recipe.layout == "pipeline":
                pipeline_step(model, batch, rank, recipe, replicas)
            elif recipe.layout == "ring":
                ring_step(model, batch, rank, recipe)
            else:
                model(batch).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            profiler.step()
    dist.barrier()
    profiler.export_chrome_trace(str(folder / f"rank{rank}_trace.json.gz"))


def run_rank(rank: int, world_size: int, runs: dict[Path, Recipe], rendezvous: str) -> None:
    torch.set_num_threads(1)
    gc.disable()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=world_size)
    for folder, recipe in runs.items():
        folder.mkdir(parents=True, exist_ok=True)
        train(rank, recipe, folder)
    dist.destroy_process_group()


def record(runs: dict[Path, Recipe]) -> None:
    """Runs the recipes one after another in the same processes, so they must have the same number of ranks."""
    (world_size,) = {recipe.ranks for recipe in runs.values()}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (world_size, runs, f"file://{scratch}/rendezvous")
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 180
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
    if any(process.exitcode for process in ranks) or time.monotonic() > deadline:
        raise SystemExit("A rank failed or hung. Its error, if any, is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    choices = {"layout": ("ddp", "fsdp", "pipeline", "ring"), "fault": FAULTS}
    for field in fields(Recipe):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default, choices=choices.get(field.name))
    options = vars(parser.parse_args())
    folder = options.pop("folder")
    record({folder: Recipe(**options)})


if __name__ == "__main__":
    main()
