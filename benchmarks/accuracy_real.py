"""How often `analyze` is right on real gloo jobs, and how close its gains come to a rerun without the fault.

    python -m benchmarks.accuracy_real [--keep FOLDER]

Its targets are those of `benchmarks.accuracy_simulated`.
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
from tests import real_faults
from tests.ranks import run_ranks
from tests.simulator.cases import Answer, Case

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


def run_with_sleeps(base: Recipe, root: Path) -> Iterator[Outcome]:
    """Each job runs with and without its fault in turns, as a machine's speed drifts. The first turn is judged."""
    layout = f"{base.layout}, {base.ranks} ranks" + ", arithmetic" * (not base.layer_ms)
    piped = base.layout == "pipeline"
    for index, (fault, delay_ms) in enumerate(FAULTS.items()):
        on = (3 if fault == "compute" else index % 2) if piped else index % base.ranks  # else the bubble hides it
        recipe = replace(base, fault=fault, on=on, delay_ms=delay_ms * (2 if piped and "rotating" in fault else 1))
        # A slow stage is fixed by moving half of its extra work to the other stage.
        mended = replace(base, layer_ms=base.layer_ms + delay_ms / 8) if piped and fault == "compute" else base
        pairs = [
            [root / f"{layout}, {fault}" / f"{name} {turn}" for name in ("faulty", "rerun")] for turn in range(TURNS)
        ]
        faulty, rerun = pairs[0]
        if not rerun.exists():
            record({folder: each for pair in pairs for folder, each in zip(pair, (recipe, mended), strict=True)})
        kind = "slow_stage" if piped and fault == "compute" else "rotating_" * ("rotating" in fault) + "straggler"
        ranks = tuple(sorted({rank for step in range(recipe.steps) for rank in recipe.victims(step)}))
        healthy = Case("sleeps", layout, job=None, style=None)
        planted = replace(
            healthy,
            answers=(Answer(kind, ranks, fault.removeprefix("rotating_")),),
            step_us=step_us(faulty),
            gain_us=statistics.median(step_us(a) - step_us(b) for a, b in pairs),
        )
        yield outcome_of(fault, planted, faulty)
        yield outcome_of(f"rerun of {fault}", healthy, rerun)


def run_with_real_work(name: str, root: Path) -> Iterator[Outcome]:
    """Every turn is judged, against the median gain of all of them."""
    folder, fault = root / name, real_faults.FAULTS[name]
    if not (folder / "steps.json").exists():
        (steps, _) = run_ranks(real_faults.record_in_turns, 2, name, folder, TURNS)
        (folder / "steps.json").write_text(json.dumps(steps))
    steps = json.loads((folder / "steps.json").read_text())
    gain_us = statistics.median(faulty_us - rerun_us for faulty_us, rerun_us in steps)
    healthy = Case("real work", f"{fault.layout}, 2 ranks, real work", job=None, style=None)
    for turn, (faulty_us, _) in enumerate(steps):
        faulty = replace(healthy, answers=(fault.answer,), step_us=faulty_us, gain_us=gain_us)
        yield outcome_of(f"{name} {turn}", faulty, folder / f"faulty {turn}")
        yield outcome_of(f"rerun of {name} {turn}", healthy, folder / f"rerun {turn}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep the traces here, and reuse those already there")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        root = keep or Path(scratch)
        outcomes = [outcome for name in real_faults.FAULTS for outcome in run_with_real_work(name, root)]
        report(outcomes + [outcome for base in LAYOUTS for outcome in run_with_sleeps(base, root)])


if __name__ == "__main__":
    main()
