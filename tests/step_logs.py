"""Step records of simulated runs, in the first version of the format. It imports nothing from rankwise.

The job is data-parallel: no rank leaves its backward pass until the last has done its own.
"""

import json
import struct
import time
import zlib
from dataclasses import dataclass

import numpy as np

PHASES = [
    *("before_forward", "loader", "forward", "before_backward", "backward", "before_optimizer", "optimizer"),
    *("gc", "compile", "save", "evaluation", "profiler"),
]
RECORD = np.dtype(
    [
        *(("position", "<u4"), ("step", "<u4"), ("unit", "<u2"), ("marks", "<u2"), ("end_ns", "<i8")),
        *(("phases", "<f4", 12), ("device", "<f4", 4), ("memory", "<f4", 2)),
    ]
)
_SHARES = {"before_forward": 0.02, "loader": 0.03, "forward": 0.3, "backward": 0.55, "optimizer": 0.1}
_BACKWARD, _AFTER_THE_COLLECTIVE = (
    PHASES.index("backward"),
    [PHASES.index("before_optimizer"), PHASES.index("optimizer")],
)


@dataclass(frozen=True)
class Fault:
    phase: str
    seconds: object  # a number, or one for each of the steps
    steps: object  # a range or a list
    ranks: object = ...  # or a list


@dataclass(frozen=True)
class Run:
    ranks: int = 4
    steps: int = 400
    step_s: float = 0.1
    faults: tuple[Fault, ...] = ()
    jitter: float = 0.01  # the scale of Student's t with 3 degrees of freedom, on each phase of each rank
    spikes: float = 0.01  # the share of steps in which some rank pauses, for a Pareto time from a tenth of a step up
    wander: float = 0.005  # the standard deviation of a slow change that all ranks share
    leak_bytes: object = 0.0  # added in each step: a number, or an array by step and rank
    seed: int = 0


def simulate(run, started_s=None):
    """The records, by step and rank. They end now, unless `started_s` is given."""
    rng, shape = np.random.default_rng(run.seed), (run.steps, run.ranks)
    knots = rng.normal(0, run.wander, run.steps // 100 + 2)
    pace_s = run.step_s * (1 + np.interp(np.arange(run.steps) / 100, np.arange(len(knots)), knots))
    phases = np.zeros((*shape, len(PHASES)), np.float32)
    for name, share in _SHARES.items():
        noise = np.maximum(1 + run.jitter * rng.standard_t(3, shape), 0.5)
        phases[:, :, PHASES.index(name)] = share * pace_s[:, None] * noise
    paused = np.flatnonzero(rng.random(run.steps) < run.spikes)
    where = (paused, rng.integers(run.ranks, size=len(paused)), rng.choice([0, 2, 4, 6], len(paused)))
    phases[where] += 0.1 * run.step_s * (1 + rng.pareto(1.5, len(paused)))
    phases[0, :, 0] += 20 * run.step_s  # the start-up
    for fault in run.faults:
        steps = np.array([step for step in fault.steps if step < run.steps], np.int64)
        seconds = np.resize(fault.seconds, len(steps))[:, None]
        phases[steps[:, None], np.arange(run.ranks)[fault.ranks], PHASES.index(fault.phase)] += seconds

    tail_s = phases[:, :, _AFTER_THE_COLLECTIVE].sum(2, dtype=np.float64)
    arrival_s = phases.sum(2, dtype=np.float64) - tail_s + np.vstack([np.zeros(run.ranks), tail_s[:-1]])
    phases[:, :, _BACKWARD] += arrival_s.max(1, keepdims=True) - arrival_s
    end_s = np.cumsum(arrival_s.max(1))[:, None] + tail_s + rng.uniform(0, 0.05, run.ranks)  # each has its own clock
    records = np.zeros(shape, RECORD)
    records["position"] = records["step"] = np.arange(run.steps)[:, None]
    records["end_ns"] = (end_s + (started_s or time.time() - end_s.max())) * 1e9
    records["phases"] = phases
    leaked = np.cumsum(np.broadcast_to(run.leak_bytes, shape), 0)
    records["memory"][:, :, 0] = 2e9 + leaked + rng.exponential(2e7, shape)
    return records


def write_rank(folder, rank, records, ranks, *, capacity=1 << 17, first=0, header=(), **status):
    """Writes the records from `first` on into the rank's file, and its status. By default the rank has ended."""
    started_ns = int(records["end_ns"][0] - records["phases"][0].sum() * 1e9)
    path = folder / "steps" / f"rank{rank}_{started_ns // 10**6}.steps"
    if not first:
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = {"format": "rankwise steps", "version": 1, "capacity": capacity, "rank": rank, "world_size": ranks}
        fields |= {"host": f"node{rank // 2}", "pid": 1, "started_ns": started_ns, **dict(header)}
        path.write_bytes((json.dumps(fields).encode() + b"\n").ljust(8192, b"\0"))
    with path.open("r+b") as file:
        position = max(first, len(records) - capacity)
        while position < len(records):
            part = records[position : position + capacity - position % capacity]
            file.seek(8192 + position % capacity * RECORD.itemsize)
            file.write(part.tobytes())
            position += len(part)
        text = json.dumps({"time_ns": int(records["end_ns"][-1]), "records": len(records), "ended": True, **status})
        file.seek(1024)
        file.write(struct.pack("<II", len(text), zlib.crc32(text.encode())) + text.encode())
    return path


def write(run, folder, started_s=None, **options):
    records = simulate(run, started_s)
    for rank in range(run.ranks):
        write_rank(folder, rank, records[:, rank], run.ranks, **options)
    return records
