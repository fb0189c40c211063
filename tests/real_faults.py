"""Real gloo jobs of two ranks, with faults that are real work and not sleeps. Rank 1 is always the one at fault."""

import gc
import json
import os
import statistics
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import rankwise
from tests.simulator.cases import Answer

SKIP, STEPS = 3, 8
_WIDTH, _BATCH = 384, 512
_RARE_STEPS = (SKIP + 2, SKIP + 5)


class RealFault(NamedTuple):
    answer: Answer
    layout: str = "ddp"


FAULTS = {
    "decoding in the loader": RealFault(Answer("straggler", (1,), "data_loading")),
    "a larger batch": RealFault(Answer("straggler", (1,), "compute")),
    "a larger batch under FSDP": RealFault(Answer("straggler", (1,), "compute"), "fsdp"),
    "sorting for a metric": RealFault(Answer("straggler", (1,), "compute")),
    "logging in Python": RealFault(Answer("straggler", (1,), "host")),
    "logging in two steps": RealFault(Answer("straggler", (1,), "host")),
    "collecting garbage": RealFault(Answer("straggler", (1,), "gc"), "fsdp"),
    "saving in every step": RealFault(Answer("straggler", (1,), "checkpoint")),
    "a larger batch behind a store's barrier": RealFault(Answer("straggler", (1,), "compute"), "barrier"),
    "a hot expert": RealFault(Answer("straggler", (1,), "experts"), "experts"),
}


class _Batches(torch.utils.data.IterableDataset):
    def __init__(self, rows, decodes):
        self.batch, self.decodes = torch.randn(rows, _WIDTH), decodes
        self.packed = zlib.compress(json.dumps([list(range(300))] * 500).encode())

    def __iter__(self):
        while True:
            for _ in range(self.decodes):
                json.loads(zlib.decompress(self.packed))
            yield self.batch


class _Experts(nn.Module):
    """Each rank has one expert. `hot_share` of all tokens go to rank 1's."""

    def __init__(self, hot_share):
        super().__init__()
        self.expert = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))
        self.hot_share = hot_share

    def forward(self, tokens):
        hot = round(self.hot_share * len(tokens))
        sent = [len(tokens) - hot, hot]
        received = [sent[dist.get_rank()]] * 2
        routed = functional.all_to_all_single_autograd(tokens, received, sent, dist.group.WORLD)
        return functional.all_to_all_single_autograd(self.expert(routed), sent, received, dist.group.WORLD)


def _model(layout, is_planted):
    if layout == "experts":
        return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), _Experts(0.9 if is_planted else 0.5))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU()) for _ in range(8)))
    if layout != "fsdp":
        return nn.parallel.DistributedDataParallel(model)
    for module in (*model, model):
        dist.fsdp.fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


def _log(records):
    return sum(len(f"{number:08d} {number / 7:.4f}") for number in range(records))


def train(rank, name, is_planted, folder):
    """Returns the mean of the recorded steps but the first, in microseconds, by this rank's own clock."""
    layout, fault = FAULTS[name].layout, name if is_planted and rank == 1 else ""
    torch.manual_seed(0)
    model = _model(layout, is_planted)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = _Batches(_BATCH * (2 if "larger batch" in fault else 1), decodes=2 * ("decoding" in fault))
    loader = iter(torch.utils.data.DataLoader(batches, batch_size=None))
    garbage = [[number] for number in range(600_000 * ("garbage" in fault))]
    store, scores, times = dist.distributed_c10d._get_default_store(), torch.randn(300_000), []
    state = {"weights": torch.randn(5_000_000 * ("saving" in fault))}
    with rankwise.profile(folder, skip=SKIP, steps=STEPS) as profile:
        for number in range(SKIP + STEPS):
            began = time.perf_counter()
            loss = model(next(loader)).square().mean()
            if layout == "barrier":
                store.set(f"{folder} {number} {rank}", "here")
                while not store.check([f"{folder} {number} {1 - rank}"]):
                    time.sleep(0.0002)
            if "sorting" in fault:
                scores.sort()
            if fault == "logging in Python" or (fault == "logging in two steps" and number in _RARE_STEPS):
                _log(40_000 if fault == "logging in Python" else 150_000)
            if garbage:
                gc.collect()
            if "saving" in fault:
                torch.save(state, Path(folder).with_suffix(".pt"))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - began)
            profile.step()
    return 1e6 * statistics.fmean(times[SKIP + ("two steps" not in name) :])


def record_in_turns(rank, name, folder, turns):
    """With the fault and without it in turns, as a machine's speed drifts. Returns each pair's mean steps."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank % len(os.sched_getaffinity(0))]})
    gc.disable()
    Path(folder).mkdir(parents=True, exist_ok=True)
    return [
        [
            train(rank, name, is_planted, Path(folder, f"{'faulty' if is_planted else 'rerun'} {turn}"))
            for is_planted in (True, False)
        ]
        for turn in range(turns)
    ]
