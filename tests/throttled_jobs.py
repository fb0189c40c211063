"""Records real DDP, FSDP2 and pipelining jobs, each rank on a host of its own behind a throttled link.

Layers sleep for most of their time, as a host does while its accelerator works, so that ranks need not compete for
cores. Nothing here imports rankwise.
"""

import gc
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile, schedule

from tests.hosts import WORLD, hosts

_PAYLOAD_SHARE = 1448 / 1514  # of a full Ethernet frame, with TCP's timestamps
_WARM_UP_STEPS = 3  # DDP settles its buckets in the second
_MOST_SECONDS_A_RUN = 90
# Some machines default to BBR, which keeps probing the link and so varies its speed.
_STEADY_TCP = "ip route replace 10.77.0.0/24 dev eth0 congctl cubic"
_SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}


@dataclass(frozen=True)
class Setup:
    layers: tuple[int, ...] = (8,)  # by pipeline stage
    replicas: int = 1
    fsdp: bool = False
    schedule: str = "1f1b"  # or "gpipe", or "interleaved" with two chunks on each rank
    microbatches: int = 1
    bucket_mb: float = 25
    overlaps: bool = True  # otherwise the backward pass stops for each bucket's all-reduce
    mb_per_s: float = 15  # of payload, out of each host
    width: int = 256
    rows: int = 64  # of a micro-batch
    layer_ms: float = 12  # forward. Backward takes twice that
    head_ms: float = 0  # the same, for the last stage's extra work
    jitter: float = 0.02  # by which a rank's speed varies from step to step
    steps: int = 6
    stacks: bool = False

    @property
    def world_size(self):
        return len(self.layers) * self.replicas


@torch.library.custom_op("example::attend", mutates_args=())
def attend(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


@torch.library.custom_op("example::score", mutates_args=())
def score(values: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return values.clone()


def _keep_seconds(ctx, inputs, output):
    ctx.seconds = inputs[1]


attend.register_autograd(lambda ctx, gradient: (attend(gradient, 2 * ctx.seconds), None), setup_context=_keep_seconds)
score.register_autograd(lambda ctx, gradient: (score(gradient, 2 * ctx.seconds), None), setup_context=_keep_seconds)


class Block(nn.Module):
    pace = 1.0  # of this rank, in this step

    def __init__(self, setup):
        super().__init__()
        self.first, self.second = nn.Linear(setup.width, setup.width), nn.Linear(setup.width, setup.width)
        self.seconds = setup.layer_ms / 1000

    def forward(self, values):
        return self.second(attend(self.first(values), self.seconds * Block.pace)).tanh()


class Head(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.seconds = setup.head_ms / 1000

    def forward(self, values):
        return score(values, self.seconds * Block.pace)


def _stage_model(setup, layers, is_last, mesh):
    blocks = [Block(setup) for _ in range(layers)]
    model = nn.Sequential(*blocks, *([Head(setup)] if is_last and setup.head_ms else []))
    if setup.replicas == 1:
        return model
    if setup.fsdp:
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        return model
    model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=setup.bucket_mb)
    if not setup.overlaps:
        model.register_comm_hook(mesh.get_group(), _blocking_all_reduce)
    return model


def _blocking_all_reduce(group, bucket):
    future = allreduce_hook(group, bucket)
    future.wait()
    return future


def _plain_step(setup, mesh):
    model = _stage_model(setup, setup.layers[0], True, mesh["dp"])
    batch = torch.randn(setup.rows, setup.width)

    def step():
        for microbatch in range(setup.microbatches):
            if not setup.fsdp:
                model.require_backward_grad_sync = microbatch == setup.microbatches - 1
            model(batch).square().mean().backward()

    return [model], step


def _pipeline_step(setup, mesh):
    stages, stage = len(setup.layers), mesh["pp"].get_local_rank()
    chunks = 2 if setup.schedule == "interleaved" else 1
    places = range(stage, stages * chunks, stages)
    models = [
        _stage_model(setup, setup.layers[stage] // chunks, at == stages * chunks - 1, mesh["dp"]) for at in places
    ]
    activation = torch.randn(setup.rows, setup.width)
    inner = activation.clone().requires_grad_()
    parts = [
        pipelining.PipelineStage(
            model,
            place,
            stages * chunks,
            torch.device("cpu"),
            input_args=inner if place else activation,
            output_args=inner,
            group=mesh["pp"].get_group(),
        )
        for model, place in zip(models, places, strict=True)
    ]
    if chunks > 1:
        plan = pipelining.ScheduleInterleaved1F1B(parts, setup.microbatches, nn.functional.mse_loss)
    else:
        plan = _SCHEDULES[setup.schedule](parts[0], setup.microbatches, nn.functional.mse_loss)
    batch = torch.randn(setup.rows * setup.microbatches, setup.width)

    def step():
        plan.step(*([] if stage else [batch]), target=batch if stage == stages - 1 else None, return_outputs=False)

    return models, step


def _train(rank, setup, folder, mesh):
    models, step = (_pipeline_step if len(setup.layers) > 1 else _plain_step)(setup, mesh)
    optimizer = torch.optim.SGD([parameter for model in models for parameter in model.parameters()], lr=1e-6)
    draw = random.Random(f"{folder.name} {rank}")
    plan = schedule(wait=_WARM_UP_STEPS - 1, warmup=1, active=setup.steps, repeat=1)
    options = {"record_shapes": True, "with_stack": setup.stacks}
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, **options) as profiler:
        for _ in range(_WARM_UP_STEPS + setup.steps):
            Block.pace = draw.lognormvariate(0, setup.jitter)
            step()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    dist.barrier()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank{rank}_trace.json"
    profiler.export_chrome_trace(str(path))
    # Network namespaces share the machine's name, where real hosts would each have their own.
    trace = json.loads(path.read_bytes()) | {"host_name": f"node{rank}"}
    path.with_suffix(".json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), 1))
    path.unlink()
    gc.collect()
    dist.barrier()


def _run_rank(runs):
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)
    gc.disable()
    store = dist.FileStore(os.environ["STORE"], int(os.environ["WORLD_SIZE"]))
    world_size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60))
    first = next(iter(runs.values()))
    mesh = dist.init_device_mesh("cpu", (len(first.layers), first.replicas), mesh_dim_names=("pp", "dp"))
    for folder, setup in runs.items():
        _train(rank, setup, folder, mesh)
    dist.destroy_process_group()


def record(runs):
    """Records each setup into its folder. Those with the same mesh and links share their processes."""
    batches = defaultdict(dict)
    for folder, setup in runs.items():
        batches[len(setup.layers), setup.replicas, setup.mb_per_s][str(folder)] = asdict(setup)
    for (stages, replicas, mb_per_s), batch in batches.items():
        _record_batch(batch, world_size=stages * replicas, mb_per_s=mb_per_s)


def _record_batch(batch, world_size, mb_per_s):
    throttle = f"tc qdisc add dev eth0 root tbf rate {8 * mb_per_s / _PAYLOAD_SHARE}mbit burst 16k latency 500ms"
    command = [sys.executable, "-m", "tests.throttled_jobs", json.dumps(batch)]
    with hosts(world_size) as inside, TemporaryDirectory() as scratch:
        world = os.environ | WORLD | {"WORLD_SIZE": str(world_size), "STORE": f"{scratch}/store"}
        for rank in range(world_size):
            subprocess.run(inside(rank, throttle), check=True)
            subprocess.run(inside(rank, _STEADY_TCP), check=True)
        ranks = [
            subprocess.Popen([*inside(rank), *command], env=world | {"RANK": str(rank)}, cwd=Path(__file__).parents[1])
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                assert process.wait(_MOST_SECONDS_A_RUN * len(batch)) == 0, "A rank failed. Its error is above."
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def step_us(folder):
    """The mean time from the end of one step to the end of the next, each on the rank that ends it last."""
    ends = defaultdict(float)
    for path in Path(folder).glob("*.json.gz"):
        for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
            if event["name"].startswith("ProfilerStep#"):
                ends[event["name"]] = max(ends[event["name"]], event["ts"] + event["dur"])
    times = sorted(ends.values())
    return statistics.fmean(later - earlier for earlier, later in pairwise(times))


if __name__ == "__main__":
    _run_rank({Path(folder): Setup(**fields) for folder, fields in json.loads(sys.argv[1]).items()})
