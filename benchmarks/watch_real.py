"""Whether `watch` gives the rank, cause and gain of faults that begin midway through real gloo jobs, and how soon.

    python -m benchmarks.watch_real [SEED] [FAULTS]

Target: within 20 s and 97% right, with steps of 100 ms. One job sleeps through most of a step, as a host does while
its device works, and the other computes on the CPU. Each gets one fault after another, with a healthy spell between.
An alert is right if it has the fault's ranks and cause, and a gain within a quarter of what the job itself measured.
"""

import gc
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.ranks import LOOPBACK

# By the place of a fault, the cause that is right.
CAUSES = {"loader": "data_loading", "loop": "host", "forward": "compute", "backward": "compute", "gc": "gc"}
HEALTHY_S, DEADLINE_S, GIVE_UP_S = 10.0, 20.0, 30.0


def job(folder, style):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, fault, matrix = dist.get_rank(), {}, torch.ones(192, 192)

    def compute(seconds):
        """By the clock, so that a fault has its size however quick the core is."""
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            matrix @ matrix

    def at(place, work):
        if fault.get("place") == place and rank in fault["ranks"]:
            work(fault["seconds"])

    def collect(seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            gc.collect()

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                at("loader", time.sleep)
                yield torch.ones(rows, 512)

    class Model(torch.nn.Sequential):
        def forward(self, batch):
            time.sleep(0.085 * (style == "sleeping"))
            at("forward", compute)
            output = super().forward(batch)
            output.register_hook(lambda _: at("backward", compute))
            return output

    rows = 16 if style == "sleeping" else 1024
    model = torch.nn.parallel.DistributedDataParallel(Model(*(torch.nn.Linear(512, 512) for _ in range(3))))
    optimiser = torch.optim.SGD(model.parameters(), 1e-9)
    gc.freeze()
    heap = [[] for _ in range(30_000)]
    with (folder / f"steps{rank}").open("w", buffering=1) as log:
        for step, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=None)):
            at("loop", time.sleep)
            at("gc", collect)
            optimiser.zero_grad()
            model(batch).sum().backward()
            optimiser.step()
            print(json.dumps([step, time.time(), fault.get("number")]), file=log)
            fault = json.loads((folder / "fault").read_text())
    return heap


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def set_fault(folder, fault):
    (folder / "next").write_text(json.dumps(fault))
    (folder / "next").replace(folder / "fault")


def trial(folder, number, draw):
    ranks = draw.choice([[0], [1], [0], [1], [0, 1]])
    fault = {"number": number, "place": draw.choice(list(CAUSES)), "ranks": ranks}
    fault["seconds"] = draw.choice([0.012, 0.02, 0.04, 0.1])
    began, alert = time.time(), None
    known = {alert["id"] for alert in lines(folder / "run/alerts.jsonl")}
    set_fault(folder, fault)
    while alert is None and time.time() - began < GIVE_UP_S:
        time.sleep(0.1)
        alert = next((alert for alert in lines(folder / "run/alerts.jsonl") if alert["id"] not in known), None)
    taken_s = time.time() - began
    set_fault(folder, {})

    steps = lines(folder / f"steps{ranks[0]}")
    first = next(step for step, _, active in steps if active == number)
    lengths = [later[1] - earlier[1] for earlier, later in itertools.pairwise(steps)]
    before_s, gain_s = (
        median(lengths[first - 41 : first - 1]),
        median(lengths[first:]) - median(lengths[first - 41 : first - 1]),
    )
    is_named = bool(alert) and (alert["ranks"], alert["cause"]) == (ranks, CAUSES[fault["place"]])
    is_right = is_named and abs(alert["gain_us"] / 1e6 - gain_s) <= gain_s / 4
    said = alert and (alert["kind"], alert["ranks"], alert["cause"], round(alert["gain_us"] / 1000, 1))
    steps_to = alert and (alert["step"] - first, alert["detected_step"] - first + 1)
    print(
        f"  {'right' if is_right else 'WRONG'} in {taken_s:4.1f} s: {fault['place']} on {ranks} adds "
        f"{gain_s * 1000:.1f} ms to {before_s * 1000:.0f}; said {said}; start error and delay {steps_to}",
        flush=True,
    )
    return is_named, is_right, is_right and taken_s <= DEADLINE_S, taken_s, alert and alert["id"]


def measure(style, seed, faults):
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(seed)
        set_fault(folder, {})
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        command = [sys.executable, "-m", "rankwise", "watch", "-o", folder / "run", "--", *launcher]
        process = subprocess.Popen(
            [*command, "-m", "benchmarks.watch_real", "job", name, style],
            env=os.environ | LOOPBACK,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            while len(lines(folder / "steps0")) < 50:
                time.sleep(0.5)
            outcomes = []
            for number in range(faults):
                time.sleep(HEALTHY_S)
                outcomes.append(trial(folder, number, draw))
        finally:
            process.terminate()
            process.wait()
        named, right, in_time, taken_s, ids = zip(*outcomes, strict=True)
        others = [alert["summary"] for alert in lines(folder / "run/alerts.jsonl") if alert["id"] not in ids]
        print(
            f"{style}: of {faults}, {sum(named)} with the right rank and cause, {sum(right)} with the gain too, and "
            f"{sum(in_time)} of those within {DEADLINE_S:.0f} s; median {median(taken_s):.1f} s; "
            f"{len(others)} other alerts in {len(lines(folder / 'steps0')):,} steps",
            *others,
            sep="\n  ",
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["job"]:
        job(Path(sys.argv[2]), sys.argv[3])
    else:
        first_seed, count = int(sys.argv[1]) if sys.argv[1:] else 0, int(sys.argv[2]) if sys.argv[2:] else 35
        for job_style in sys.argv[3:] or ("sleeping", "computing"):
            measure(job_style, first_seed, count)
