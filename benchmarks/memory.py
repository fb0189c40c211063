"""`rankwise memory` against the truth of real CPU jobs, and against `pickle.load` on a large snapshot.

python -m benchmarks.memory jobs FOLDER       categories against real tensors, and predictions against reruns
python -m benchmarks.memory leaks FOLDER      planted leaks, and healthy jobs
python -m benchmarks.memory snapshot FOLDER   time and memory for a snapshot of 1 GB
"""

import argparse
import gc
import json
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

import rankwise
from tests import memory_job
from tests.snapshots import large_snapshot

# By fix: the job's options for the rerun, and the options that predict it.
FIXES = {
    "checkpoint": (["--checkpoint"], {"checkpoint": "Block"}),
    "a third of the micro-batch": (["--batch", "4"], {"batch_scale": 1 / 3}),
    "half, accumulated": (["--batch", "6", "--accumulate", "2"], {"batch_scale": 0.5, "accumulate": True}),
    "sharded optimiser": (["--shard-optimizer"], {"shard_optimizer": 2}),
    "linear_cross_entropy": (["--fused-loss"], {"linear_cross_entropy": True}),
    "checkpoint and the loss": (
        ["--checkpoint", "--fused-loss"],
        {"checkpoint": "Block", "linear_cross_entropy": True},
    ),
}
APPLIES = {
    "ddp": list(FIXES),
    "fsdp": ["checkpoint", "a third of the micro-batch", "half, accumulated", "linear_cross_entropy"],
    "pipeline": ["checkpoint", "a third of the micro-batch"],
}
SHAPES = {
    "narrow": [],
    "wide": ["--width", "256", "--layers", "2", "--vocabulary", "3000", "--length", "32"],
}


def record(folder, layout, options, skip=2, steps=2):
    """A recording that is already there is used again."""
    if not folder.exists():
        recording = [
            sys.executable,
            "-m",
            "rankwise",
            "record",
            "--memory",
            "--skip",
            skip,
            "--steps",
            steps,
            "-o",
            folder,
        ]
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
        job = [memory_job.__file__, layout, "--truth", folder / "truth", "--steps", skip + steps + 1, *options]
        subprocess.run([*map(str, [*recording, "--", *launch, *job])], check=True, capture_output=True)
    return folder


def jobs(folder, shapes):
    errors = []
    for shape in shapes:
        for layout, fixes in APPLIES.items():
            base = record(folder / f"{shape}-{layout}", layout, SHAPES[shape])
            result = rankwise.memory(base)
            print(f"{shape} {layout}: a peak of {result.peak_bytes:,}")
            show_categories(base, result, layout, shape)
            for name in fixes:
                options, asked = FIXES[name]
                rerun = record(folder / f"{shape}-{layout}-{name}", layout, [*SHAPES[shape], *options])
                predicted, real = (
                    rankwise.memory(base, **asked).fixes[0].predicted_peak_bytes,
                    rankwise.memory(rerun).peak_bytes,
                )
                errors.append(abs(predicted / real - 1))
                print(f"  {name}: {predicted:,} predicted, {real:,} real ({predicted / real - 1:+.1%})", flush=True)
    print(f"{len(errors)} predictions: {statistics.median(errors):.2%} at the median, {max(errors):.2%} at worst")


def show_categories(folder, result, layout, shape):
    """Parameters and state are live at the peak. Gradients are whole only later, so the chart's highest is taken."""
    truth = json.loads((folder / "truth" / "0.json").read_text())
    if layout != "pipeline":
        options = memory_job.parse([layout, *SHAPES[shape]])
        truth["activations"] = memory_job.saved_for_backward(memory_job.Transformer(options), options)
    for name, real in truth.items():
        levels = result._charts[0].by_category[name]
        found = min(levels) if name == "parameters" else max(levels) if name != "gradients" else levels[-1]
        print(f"  {name}: {found:,} found, {real:,} real ({found / real - 1:+.1%})")


def leaks(folder):
    """Each healthy job is recorded from its first step, while its optimiser's state and a cache are growing."""
    for layout in APPLIES:
        healthy = rankwise.memory(record(folder / f"healthy-{layout}", layout, ["--cache-steps", "4"], skip=0, steps=8))
        planted = healthy.peak_bytes // 400 * 4
        leaky = rankwise.memory(record(folder / f"leak-{layout}", layout, ["--leak-bytes", planted], skip=2, steps=8))
        found = [
            [(each.ranks, each.line, each.bytes_per_step) for each in run.findings if each.kind == "leak"]
            for run in (healthy, leaky)
        ]
        print(f"{layout}: healthy {found[0]}; with {planted:,} a step on rank 1, {found[1]}")


def measured(*command):
    """Seconds, and the bytes of the process or its child that took the most."""
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def write_snapshot(path, size_bytes, shares_lists):
    gc.disable()
    with path.open("wb") as file:
        pickle.dump(large_snapshot(size_bytes, shares_lists), file)


def snapshot(folder, size_bytes):
    """PyTorch gives each event a list of its own with C++'s frames, and may share one list between equal stacks."""
    for name, shares_lists in (("own lists", False), ("shared lists", True)):
        path = folder / f"{name}.pickle"
        if not path.exists():
            with multiprocessing.Pool(1) as pool:  # so that this process stays small
                pool.apply(write_snapshot, (path, size_bytes, shares_lists))
        peer = measured("-c", "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)", path)
        ours = measured("-m", "rankwise", "memory", path)
        print(
            f"{name}, {path.stat().st_size / 1e9:.2f} GB: {ours[0]:.1f} s against {peer[0]:.1f} "
            f"({ours[0] / peer[0]:.2f} times), {ours[1] / 1e9:.2f} GB against {peer[1] / 1e9:.2f} "
            f"({ours[1] / peer[1]:.2f} times)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("jobs", "leaks", "snapshot"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--gb", type=float, default=1.0)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.what == "jobs":
        jobs(arguments.folder, arguments.shapes)
    elif arguments.what == "leaks":
        leaks(arguments.folder)
    else:
        snapshot(arguments.folder, int(arguments.gb * 1e9))
