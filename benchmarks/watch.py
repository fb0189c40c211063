"""What `watch` costs a job, and what following a large one costs the watcher.

    python -m benchmarks.watch

Targets: at most 0.3% of a 100 ms step, as CPU time of all threads; flat memory and bounded disk over a million steps;
and 4,096 ranks at a step a second followed in under one core and 1 GB.
"""

import multiprocessing.util
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch import nn

from rankwise.capture.injected import Injected
from rankwise.capture.watcher_process import WatcherProcess
from rankwise.live.snapshot import read_snapshot
from rankwise.records.plan import RecordingPlan, WatchSettings
from tests.programs import free_ports
from tests.ranks import started
from tests.step_logs import Fault, Run, simulate, write_rank

STEP_S, STEPS, ROUNDS = 0.1, 200, 9


def watch(folder):
    """As the command does, but with no first profile, whose cost falls under the budget for profiles."""
    Injected(RecordingPlan(str(folder), on_request=True, watches=True))._on_world()


def loop(steps, pause_s):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimiser = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(steps, 8)):
        if pause_s:
            time.sleep(pause_s)  # which leaves the caches as cold as real work would
        optimiser.zero_grad()
        model(batch).sum().backward()
        optimiser.step()
        yield


def cpu_per_step(rank, folder, port):
    """Rank 0 answers requests and hosts the store, and rank 1 polls it. No collective runs, since gloo spins."""
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    if folder:
        watch(folder)
    times = [time.process_time() for _ in loop(STEPS + 21, STEP_S)]
    dist.barrier()
    return (times[-1] - times[20]) / STEPS


def results(pipes):
    outcomes = [pipe.recv() for pipe in pipes]
    assert all(fine for fine, _ in outcomes), outcomes
    return [result for _, result in outcomes]


def cost():
    """The two jobs run at the same time, and mostly sleep, so that the machine is in the same state for both."""
    added = []
    for _ in range(ROUNDS):
        ports = free_ports(2)
        with (
            tempfile.TemporaryDirectory() as folder,
            started(cpu_per_step, 2, None, ports[0]) as (_, plain),
            started(cpu_per_step, 2, folder, ports[1]) as (_, watched),
        ):
            added.append([on - off for on, off in zip(results(watched), results(plain), strict=True)])
    for rank, times in enumerate(zip(*added, strict=True)):
        print(
            f"rank {rank}: {median(times) * 1e6:.0f} us a step, or {median(times) / STEP_S:.2%} of 100 ms "
            f"({min(times) * 1e6:.0f} to {max(times) * 1e6:.0f} us in {ROUNDS} pairs of runs)"
        )


def million_steps(_, folder):
    watch(folder)
    optimiser, sizes = torch.optim.SGD(nn.Linear(2, 2).parameters()), []
    for step in range(1, 1_000_001):
        optimiser.step()
        if step in (100_000, 1_000_000):
            sizes.append(psutil.Process().memory_info().rss)
    multiprocessing.util._run_finalizers(100)
    return sizes, sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def growth():
    with tempfile.TemporaryDirectory() as folder, started(million_steps, 1, folder) as (_, pipes):
        (((early, late), disk),) = results(pipes)
    print(f"a million steps: {(late - early) / 1e6:.1f} MB more memory than after a tenth; {disk / 1e6:.1f} MB of disk")


def following(ranks=4096, earlier_steps=600, live_steps=90):
    """This process plays the ranks. One of them turns slow on the way."""
    late = Fault("loader", 0.5, range(earlier_steps + 20, 10_000), [1234])
    run = Run(ranks=ranks, steps=earlier_steps + live_steps, step_s=0.9, faults=(late,))
    records = simulate(run, started_s=time.time() - 20 - earlier_steps)

    def write_until(count, first):
        for rank in range(ranks):
            write_rank(folder, rank, records[:count, rank], ranks, first=first, ended=False, time_ns=time.time_ns())

    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as metrics:
        folder = Path(name)
        write_until(earlier_steps, 0)
        began = time.monotonic()
        watcher = WatcherProcess(WatchSettings(name, profile_budget=0, prometheus=metrics))
        process = psutil.Process(watcher._process.pid)
        while not (snapshot := read_snapshot(folder)) or snapshot.steps < earlier_steps:
            time.sleep(0.2)
        print(f"caught up with {earlier_steps} steps of {ranks:,} ranks in {time.monotonic() - began:.1f} s")
        began, cpu_before = time.monotonic(), sum(process.cpu_times()[:2])
        for step in range(earlier_steps, run.steps):
            write_until(step + 1, step)
            time.sleep(max(began + step - earlier_steps + 1 - time.monotonic(), 0))
        cores = (sum(process.cpu_times()[:2]) - cpu_before) / (time.monotonic() - began)
        peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        snapshot = read_snapshot(folder)
        process.kill()
    print(
        f"following: {cores:.2f} of a core and {peak / 1e6:.0f} MB at most, {run.steps - snapshot.steps} steps behind"
    )
    print("alerts:", [(alert.kind.value, alert.ranks[:3], alert.step) for alert in snapshot.run.alerts])


if __name__ == "__main__":
    for part in (cost, growth, following):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
