"""How often `analyze` is right on real gloo jobs, and how close its gains come to a rerun without the fault.

python -m benchmarks.accuracy_real [--keep FOLDER]
"""

import argparse
import gzip
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.scoring import Outcome, outcome_of, report
from examples.gloo_job import Recipe, record
from tests.simulator.cases import Case

LAYOUTS = [
    Recipe("ddp", ranks=2, steps=10),
    Recipe("ddp", ranks=4, steps=10, layer_ms=20),
    Recipe("fsdp", ranks=2, steps=10, layer_ms=15),
    Recipe("fsdp", ranks=3, steps=10, layer_ms=30),
    Recipe("pipeline", ranks=4, steps=10, layer_ms=12),
    Recipe("ddp", ranks=2, steps=10, layer_ms=0, batch=8192),  # all of its time is real arithmetic
]
FAULTS = {"data_loading": 15, "compute": 25, "host": 50, "gc": 20, "checkpoint": 80, "rotating_gc": 40}


def recorded(recipe: Recipe, root: Path) -> Path:
    folder = root / "-".join(map(str, vars(recipe).values()))
    if not folder.exists():
        record(recipe, folder)
    return folder


def step_us(folder: Path) -> float:
    """Read with no help from rankwise. The first step carries the profiler's start-up."""
    lengths = []
    for path in folder.glob("*.json.gz"):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        steps = sorted((event["ts"], event["dur"]) for event in events if event["name"].startswith("ProfilerStep#"))
        lengths += [length for _, length in steps[1:]]
    return statistics.fmean(lengths)


def run(base: Recipe, root: Path) -> list[Outcome]:
    name = f"{base.layout}, {base.ranks} ranks" + ", arithmetic" * (not base.layer_ms)
    healthy = [recorded(replace(base, seed=seed), root) for seed in range(3)]
    outcomes = [outcome_of(each.name, Case(name, None, None, step_us(each)), each) for each in healthy]
    rerun_us = statistics.median(map(step_us, healthy))
    for index, (fault, delay_ms) in enumerate(FAULTS.items()):
        piped = base.layout == "pipeline"
        on = (3 if fault == "compute" else index % 2) if piped else index % base.ranks  # else the bubble hides it
        recipe = replace(base, fault=fault, on=on, delay_ms=delay_ms * (2 if piped and "rotating" in fault else 1))
        folder = recorded(recipe, root)
        kind = "rotating_straggler" if "rotating" in fault else "slow_stage" if piped and fault == "compute" else "straggler"
        ranks = tuple(sorted({rank for step in range(recipe.steps) for rank in recipe.victims(step)}))
        answer = (kind, ranks, fault.removeprefix("rotating_"), step_us(folder) - rerun_us)
        outcomes.append(outcome_of(folder.name, Case(name, None, None, step_us(folder), *answer), folder))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep the traces here, and reuse those already there")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        report([outcome for base in LAYOUTS for outcome in run(base, keep or Path(scratch))])


if __name__ == "__main__":
    main()
