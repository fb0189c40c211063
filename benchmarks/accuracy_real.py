"""How often `analyze` is right on real gloo jobs, and how close its gains come to a rerun without the fault.

python -m benchmarks.accuracy_real [--keep FOLDER]
"""

import argparse
import gzip
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.scoring import Outcome, outcome_of, report
from examples.gloo_job import Recipe, record
from tests.simulator.cases import Case

LAYOUTS = [
    Recipe("ddp", ranks=2, steps=8, layer_ms=25),
    Recipe("ddp", ranks=4, steps=8, layer_ms=25),
    Recipe("fsdp", ranks=2, steps=8, layer_ms=25),
    Recipe("fsdp", ranks=3, steps=8, layer_ms=25),
    Recipe("pipeline", ranks=4, steps=8, layer_ms=12),
    Recipe("ddp", ranks=2, steps=8, layer_ms=0, batch=1024, width=512),  # all of its time is real arithmetic
]
TURNS = 5
FAULTS = {"data_loading": 15, "compute": 25, "host": 50, "gc": 20, "checkpoint": 80, "rotating_gc": 40}


def step_us(folder: Path) -> float:
    """Read with no help from rankwise. The first step carries the profiler's start-up."""
    lengths = []
    for path in folder.glob("*.json.gz"):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        steps = sorted((event["ts"], event["dur"]) for event in events if event["name"].startswith("ProfilerStep#"))
        lengths += [length for _, length in steps[1:]]
    return statistics.fmean(lengths)


def run(base: Recipe, root: Path) -> Iterator[Outcome]:
    """Each job runs with and without its fault in turns, as a machine's speed drifts. The first turn is judged."""
    layout = f"{base.layout}, {base.ranks} ranks" + ", arithmetic" * (not base.layer_ms)
    piped = base.layout == "pipeline"
    for index, (fault, delay_ms) in enumerate(FAULTS.items()):
        on = (3 if fault == "compute" else index % 2) if piped else index % base.ranks  # else the bubble hides it
        recipe = replace(base, fault=fault, on=on, delay_ms=delay_ms * (2 if piped and "rotating" in fault else 1))
        pairs = [
            [root / f"{layout}, {fault}" / f"{name} {turn}" for name in ("faulty", "rerun")] for turn in range(TURNS)
        ]
        faulty, rerun = pairs[0]
        if not rerun.exists():
            record({folder: each for pair in pairs for folder, each in zip(pair, (recipe, base), strict=True)})
        kind = "slow_stage" if piped and fault == "compute" else "rotating_" * ("rotating" in fault) + "straggler"
        ranks = tuple(sorted({rank for step in range(recipe.steps) for rank in recipe.victims(step)}))
        answer = (
            kind,
            ranks,
            fault.removeprefix("rotating_"),
            statistics.median(step_us(a) - step_us(b) for a, b in pairs),
        )
        yield outcome_of(fault, Case(layout, None, None, step_us(faulty), *answer), faulty)
        yield outcome_of(f"rerun of {fault}", Case(layout, None, None, step_us(rerun)), rerun)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep the traces here, and reuse those already there")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        report([outcome for base in LAYOUTS for outcome in run(base, keep or Path(scratch))])


if __name__ == "__main__":
    main()
