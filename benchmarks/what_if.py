"""How close the plans of `what-if` come to a rerun with the change made.

    python -m benchmarks.what_if simulated [--seeds 1000-1023]
    python -m benchmarks.what_if real [--keep FOLDER]

The real jobs run on gloo, each rank in a network namespace behind a throttled link, which needs root. The targets are
an error of 3% at the median and 8% at p90, the truth in the range nine times in ten, and from a sweep
a choice within 2% of the best.
"""

import argparse
import gc
import hashlib
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rankwise
from tests import throttled_jobs
from tests.simulator import runs
from tests.simulator.jobs import Fault, Job, Noise
from tests.simulator.kineto import write_traces
from tests.throttled_jobs import Setup

MOST_MEDIAN, MOST_P90, LEAST_IN_RANGE, MOST_REGRET = 0.03, 0.08, 0.9, 0.02
RERUN_STEPS = 10


class Trial(NamedTuple):
    """A question, and the job that answers it."""

    options: dict[str, Any]
    rerun: Any
    work: float = 1  # of a step, against the recorded job's


class Result(NamedTuple):
    options: dict[str, Any]
    predicted_us: float
    range_us: tuple[float, float]
    true_us: float
    work: float

    @property
    def error(self) -> float:
        return self.predicted_us / self.true_us - 1

    @property
    def in_range(self) -> bool:
        return self.range_us[0] <= self.true_us <= self.range_us[1]


class Sweep(NamedTuple):
    job: str
    option: str
    results: list[Result]
    refused: int

    @property
    def regret(self) -> float:
        """The throughput that is lost by taking the predicted best for the true one."""
        chosen = max(self.results, key=lambda result: result.work / result.predicted_us)
        return 1 - chosen.work / chosen.true_us / max(result.work / result.true_us for result in self.results)


def swept(name: str, option: str, folder: Path, trials: list[Trial], true_us: list[float]) -> Sweep:
    results = []
    for trial, time_us in zip(trials, true_us, strict=True):
        try:
            found = rankwise.what_if(folder, **trial.options, workers=1)
        except rankwise.RankwiseError as error:
            print(f"{name}, {trial.options}: {error}", file=sys.stderr)
        else:
            results.append(
                Result(trial.options, found.predicted_step_us, found.predicted_range_us, time_us, trial.work)
            )
    return Sweep(name, option, results, len(trials) - len(results))


def moved(layers: tuple[int, ...], source: int, target: int, count: int) -> tuple[int, ...]:
    return tuple(number + count * ((stage == target) - (stage == source)) for stage, number in enumerate(layers))


def random_job(seed: int) -> Job:
    """Every data group and every pipeline link crosses hosts, so that the traces can support a larger job."""
    draw = random.Random(seed)
    layout = (
        {"dp": 4},
        {"dp": 4, "fsdp": True},
        {"dp": 2, "tp": 2},
        {"dp": 1, "pp": 4},
        {"dp": 2, "pp": 2},
        {"dp": 2, "pp": 3, "tp": 2},
        {"dp": 4, "fsdp": True, "shards": 2},
        {"dp": 2, "pp": 2, "fsdp": True},
    )[seed % 8]
    job = Job(**layout, seed=seed, layers=draw.choice([4, 6, 8]), steps=draw.choice([5, 8]))
    gradient_bytes = draw.choice([10, 40, 100]) << 20
    if job.pp > 1:
        schedule = draw.choice(["1f1b", "1f1b", "gpipe", "interleaved"])
        job = replace(job, schedule=schedule, microbatches=job.pp * draw.choice([1, 2]), head=draw.choice([0, 4, 10]))
    pauses = (Fault("rotating_host", draw.uniform(500, 3000)),)
    return replace(
        job,
        ranks_per_host=job.tp,
        kernel_us=draw.choice([200, 400, 800]),
        launch_us=draw.choice([8, 12, 30]),
        gradient_bytes=gradient_bytes,
        activation_bytes=draw.choice([2, 8, 24]) << 20,
        bytes_per_us=draw.choice([10_000, 25_000, 50_000]),
        bucket_bytes=0 if job.fsdp else gradient_bytes * draw.choice([1, 2]),
        overlaps=draw.random() < 0.7,
        syncs=draw.choice(["step", "step", "never"]),
        metric_reductions=draw.choice([0, 1]),
        noise=Noise(rank_step=draw.choice([0.005, 0.02, 0.05]), tail=draw.choice([0, 0.01])),
        faults=draw.choice([(), (), (Fault("lengths", 0.08),), pauses]),
    )


def simulated_trials(job: Job) -> Iterator[tuple[str, list[Trial]]]:
    def resized(count: int) -> Job:
        return replace(job, dp=count, optimizer_share=job.dp / count if job.fsdp and not job.shards else 1)

    if job.dp > 1:
        counts = [count * job.dp for count in ((2, 4) if job.world_size > 4 else (2, 4, 16))]
        yield "data-parallel", [Trial({"data_parallel": count}, resized(count), count / job.dp) for count in counts]
    rates = [job.bytes_per_us * times for times in (0.25, 0.5, 2, 4)]
    groups = ["data"] * (job.dp > 1) + ["pipeline"] * (job.pp > 1)
    if job.tp > 1:  # within a host, the simulator's links are five times as fast
        groups.append("tensor")
    yield (
        "bandwidth",
        [
            Trial(
                {"bandwidth": {group: rate / 1000 * (5 if group == "tensor" else 1) for group in groups}},
                replace(job, bytes_per_us=rate),
            )
            for rate in rates
        ],
    )
    if job.dp > 1 and not job.fsdp:
        sizes = [
            job.gradient_bytes * layers for layers in (1, 2, 3, 8) if job.gradient_bytes * layers != job.bucket_bytes
        ]
        yield "bucket-mb", [Trial({"bucket_mb": size / 2**20}, replace(job, bucket_bytes=size)) for size in sizes]
    if job.dp > 1 and not job.overlaps:
        yield "overlap", [Trial({"overlap": "data"}, replace(job, overlaps=True))]
    if job.pp > 1 and job.schedule != "interleaved":
        yield "overlap", [Trial({"overlap": "pipeline"}, replace(job, early_recvs=True))]
    counts = [count for count in (job.pp, 2 * job.pp, 4 * job.pp) if count != job.microbatches]
    yield (
        "microbatches",
        [
            Trial({"microbatches": count}, replace(job, microbatches=count), count / job.microbatches)
            for count in counts
        ],
    )
    if job.pp > 1:
        names = ["gpipe", "1f1b", "interleaved"]
        yield "schedule", [Trial({"schedule": name}, replace(job, schedule=name)) for name in names]
        layers, last = (job.layers,) * job.pp, job.pp - 1
        moves = [(last, 0, 2), (0, last, 2)] + [(last, 0, 1)] * (job.schedule != "interleaved")
        yield "move-layers", [Trial({"move_layers": move}, replace(job, split=moved(layers, *move))) for move in moves]
    if job.dp > 1:
        options = {"data_parallel": 2 * job.dp, "microbatches": 2 * job.microbatches}
        rerun = replace(resized(2 * job.dp), microbatches=2 * job.microbatches)
        if job.pp > 1:
            options, rerun = options | {"schedule": "interleaved"}, replace(rerun, schedule="interleaved")
        yield "combined", [Trial(options, rerun)]


def simulated(seeds: range, root: Path) -> Iterator[Sweep]:
    """A rerun draws its noise anew."""
    for seed in seeds:
        job = random_job(seed)
        folder = write_traces(job, root / str(seed))
        for option, trials in simulated_trials(job):
            true_us = [rerun_us(replace(trial.rerun, seed=-1 - seed, steps=RERUN_STEPS), root) for trial in trials]
            yield swept(f"seed {seed}", option, folder, trials, true_us)


def rerun_us(job: Job, root: Path) -> float:
    path = root / f"{hashlib.sha256(repr(job).encode()).hexdigest()}.txt"
    if not path.exists():
        gc.disable()  # it would take most of the time, with so many tasks alive
        path.write_text(str(runs.step_us(job)))
        gc.enable()
    return float(path.read_text())


REAL_JOBS = {
    "ddp": Setup(replicas=2, bucket_mb=1),
    "ddp with jitter": Setup(replicas=3, bucket_mb=2, mb_per_s=30, jitter=0.06, steps=10),
    "blocking ddp": Setup(replicas=2, bucket_mb=1, overlaps=False),
    "blocking ddp on 3": Setup(layers=(6,), replicas=3, bucket_mb=0.5, overlaps=False, mb_per_s=30),
    "fsdp": Setup(layers=(4,), replicas=2, fsdp=True, layer_ms=20),
    "1f1b": Setup(layers=(4, 4, 4), microbatches=3, head_ms=16, layer_ms=8),
    "gpipe": Setup(layers=(2, 6), microbatches=4, schedule="gpipe", layer_ms=8, rows=128),
    "interleaved": Setup(layers=(4, 4), microbatches=4, schedule="interleaved", layer_ms=8, head_ms=8),
    "1f1b with ddp": Setup(layers=(4, 4), replicas=2, microbatches=2, bucket_mb=1, head_ms=12),
}


def real_trials(setup: Setup) -> Iterator[tuple[str, list[Trial]]]:
    stages = len(setup.layers)
    if setup.replicas > 1:
        counts = [count for count in ((2, 3, 4, 6) if stages == 1 else (3,)) if count != setup.replicas]
        yield (
            "data-parallel",
            [
                Trial({"data_parallel": count}, replace(setup, replicas=count), count / setup.replicas)
                for count in counts
            ],
        )
    rates = [setup.mb_per_s * times for times in (0.5, 2)]
    yield "bandwidth", [Trial({"bandwidth": f"all={rate}MB/s"}, replace(setup, mb_per_s=rate)) for rate in rates]
    if setup.replicas > 1 and not setup.fsdp:
        sizes = [size for size in (0.25, 1, 2, 25) if size != setup.bucket_mb]
        yield "bucket-mb", [Trial({"bucket_mb": size}, replace(setup, bucket_mb=size)) for size in sizes]
    if not setup.overlaps:
        yield (
            "overlap",
            [
                Trial({"overlap": "data", "bucket_mb": size}, replace(setup, overlaps=True, bucket_mb=size))
                for size in (0.5, 1, 2)
            ],
        )
    counts = [setup.microbatches * times for times in (2, 3)]
    yield (
        "microbatches",
        [
            Trial({"microbatches": count}, replace(setup, microbatches=count), count / setup.microbatches)
            for count in counts
        ],
    )
    if stages > 1:
        names = [name for name in ("gpipe", "1f1b", "interleaved") if name != setup.schedule]
        yield "schedule", [Trial({"schedule": name}, replace(setup, schedule=name)) for name in names]
        moves = [(stages - 1, 0, 2)] + [(stages - 1, 0, 1), (0, 1, 1)] * (setup.schedule != "interleaved")
        yield (
            "move-layers",
            [Trial({"move_layers": move}, replace(setup, layers=moved(setup.layers, *move))) for move in moves],
        )


def real(root: Path) -> Iterator[Sweep]:
    for name, setup in REAL_JOBS.items():
        sweeps = list(real_trials(setup))
        folders = {
            (option, index): root / name / f"{option} {index}"
            for option, trials in sweeps
            for index in range(len(trials))
        }
        if not (root / name).exists():
            reruns = {
                folders[option, index]: trial.rerun for option, trials in sweeps for index, trial in enumerate(trials)
            }
            throttled_jobs.record({root / name / "recorded": setup} | reruns)
        for option, trials in sweeps:
            true_us = [throttled_jobs.step_us(folders[option, index]) for index in range(len(trials))]
            yield swept(name, option, root / name / "recorded", trials, true_us)


def report(sweeps: list[Sweep]) -> bool:
    """Returns whether all the sweeps together meet the targets."""
    by_option = defaultdict(list)
    for sweep in sweeps:
        by_option[sweep.option].append(sweep)
    print("Option          Reruns  Refused  Median     p90  In range   Range  Good choices")
    for option, found in (*sorted(by_option.items()), ("all", sweeps)):
        results = [result for sweep in found for result in sweep.results]
        median, p90 = np.quantile([abs(result.error) for result in results], [0.5, 0.9])
        in_range = np.mean([result.in_range for result in results])
        width = np.median([np.ptp(result.range_us) / 2 / result.predicted_us for result in results])
        choices = [sweep.regret <= MOST_REGRET for sweep in found if len(sweep.results) > 1]
        refused = sum(sweep.refused for sweep in found)
        figures = (
            f"{median:8.1%}{p90:8.1%}{in_range:10.0%}{f'±{width:.1%}':>8}{f'{sum(choices)} of {len(choices)}':>14}"
        )
        print(f"{option:15}{len(results):7}{refused:9}{figures}")
    return bool(median <= MOST_MEDIAN and p90 <= MOST_P90 and in_range >= LEAST_IN_RANGE and all(choices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", choices=["simulated", "real"])
    parser.add_argument("--seeds", default="1000-1023")
    parser.add_argument("--keep", type=Path, help="record into this folder, or reuse what is there")
    parser.add_argument("--verbose", action="store_true", help="list every rerun, and not only those out of range")
    arguments = parser.parse_args()
    first, last = map(int, arguments.seeds.split("-"))
    sweeps = []
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        for sweep in real(root) if arguments.jobs == "real" else simulated(range(first, last + 1), root):
            sweeps.append(sweep)
            for result in sweep.results:
                if arguments.verbose or not result.in_range or abs(result.error) > MOST_P90:
                    low, high = (end / result.true_us - 1 for end in result.range_us)
                    print(f"{sweep.job}, {result.options}: {result.error:+.1%} ({low:+.1%} to {high:+.1%})", flush=True)
            if len(sweep.results) > 1 and sweep.regret > MOST_REGRET:
                print(f"{sweep.job}, {sweep.option}: the choice loses {sweep.regret:.1%}")
    sys.exit(0 if report(sweeps) else 1)


if __name__ == "__main__":
    main()
