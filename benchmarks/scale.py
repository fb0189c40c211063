"""Memory and time on one 3 GB trace, on 8,192 ranks and on a simulated job of 2,048. Needs Linux and Chromium.

    python -m benchmarks.scale [SOURCE] [--keep FOLDER] [--only trace ranks simulated dask growth]

Targets, for both large jobs: under 4 GB with the page, at most 1.2 times the time per rank of 256 ranks, under 30 s
across ranks and under 45 s from the cache. The simulated job's planted fault must be found. Ten times as many
unrelated traces, windows or groups must take no more than about ten times as long. It all takes half an hour.
"""

import argparse
import gc
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from distributed import LocalCluster
from playwright.sync_api import sync_playwright

import rankwise
from benchmarks.grow import grow, read
from benchmarks.speed import RANKWISE, measure
from tests.handmade import collective, kernel, save, save_ranks, step, trace
from tests.simulator import Fault, Job, Style, write_traces
from tests.simulator.runs import true_gain_us

STEPS, FEW_RANKS, DASK_RANKS = 10, 256, 1024
SLOW_RANK = 173
SIMULATED = Job(
    dp=64, tp=8, pp=4, microbatches=4, layers=2, steps=STEPS, ranks_per_host=8,
    faults=(Fault("compute", 0.3, (SLOW_RANK,)),),
)  # fmt: skip


class Run(NamedTuple):
    seconds: float
    after_reading_s: float  # from when its first workers had gone
    megabytes: float  # the peak of the sum of all its processes' resident memory
    result: dict


def children_of(pid: int) -> list[psutil.Process]:
    """psutil's own search goes through all the machine's processes, which would take a tenth of a core."""
    return [psutil.Process(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def analyse(*arguments: object) -> Run:
    """Its processes are looked at every 20 ms."""
    began, peak, had_workers, read_at = time.perf_counter(), 0, False, None
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([RANKWISE, "analyze", "--json", *map(str, arguments)], stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                workers = children_of(process.pid)
                if had_workers and not workers:
                    read_at = read_at or time.perf_counter()
                had_workers |= bool(workers)
                peak = max(peak, sum(member.memory_info().rss for member in [process, *workers]))
            time.sleep(0.02)
        ended = time.perf_counter()
        if process.returncode:
            raise SystemExit("rankwise failed.")
        output.seek(0)
        return Run(ended - began, ended - (read_at or began), peak / 1e6, json.load(output))


def open_page(path: Path) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto(path.absolute().as_uri())
        page.wait_for_selector("section")  # the script has run, and it draws all of them at once
        page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - began


def show(name: str, run: Run) -> Run:
    print(f"{name}: {run.seconds:.1f} s and {run.megabytes:,.0f} MB", flush=True)
    return run


def one_trace(source: Path, root: Path) -> None:
    folder = root / "one"
    if not folder.exists():
        grow(source, folder, 1, round(3e9 / len(read(min(source.glob("*.json*"))))))
    show("One trace of 3 GB, with --workers 1", analyse(folder, "--no-cache", "--workers", 1))
    show("The same on every core", analyse(folder, "--no-cache"))


def many_ranks(few: Path, many: Path, page: Path) -> Run:
    small = show(f"{FEW_RANKS} ranks", analyse(few))
    large = analyse(many)
    ranks = large.result["world_size"]
    show(f"{ranks:,} ranks", large)
    print(f"  Time per rank, over that of {FEW_RANKS}: {large.seconds / ranks / (small.seconds / FEW_RANKS):.2f}")
    print(f"  Across ranks, and printing: {large.after_reading_s:.1f} s")
    show("The same, from the cache", analyse(many))
    show("The same, with --html", analyse(many, "--html", page))
    print(f"  The page has {page.stat().st_size / 1e6:.1f} MB and opens in {open_page(page):.2f} s.")
    return large


def grown_ranks(source: Path, root: Path) -> None:
    few, many = (
        folder if (folder := root / f"{ranks}x{STEPS}").exists() else grow(source, folder, ranks, STEPS)
        for ranks in (FEW_RANKS, 8192)
    )
    many_ranks(few, many, root / "report.html")


def on_dask(source: Path, root: Path) -> None:
    """What the scheduler and the client spend on each file limits a cluster of any size."""
    folder = root / f"{DASK_RANKS}x{STEPS}"
    if not folder.exists():
        grow(source, folder, DASK_RANKS, STEPS)
    show(f"{DASK_RANKS:,} ranks on local workers", analyse(folder, "--no-cache"))
    with LocalCluster(n_workers=os.cpu_count(), threads_per_worker=1, dashboard_address=None) as cluster:
        began = time.process_time()  # the scheduler runs in this process
        process = [RANKWISE, "analyze", "--json", "--no-cache", "--scheduler", cluster.scheduler_address, folder]
        seconds, _ = measure(list(map(str, process)))
        scheduler_ms = 1000 * (time.process_time() - began) / DASK_RANKS
    print(f"The same on Dask: {seconds:.1f} s, with {scheduler_ms:.1f} ms of the scheduler's CPU for each file")


def simulate(job: Job, folder: Path) -> None:
    gc.disable()  # which would take most of the time
    (folder.with_suffix(".json")).write_text(json.dumps(true_gain_us(job, *job.faults)))
    write_traces(job, folder)


def simulated_ranks(_source: Path, root: Path) -> None:
    few, many = root / "simulated-few", root / "simulated-many"
    for job, folder in ((replace(SIMULATED, dp=FEW_RANKS // 32), few), (SIMULATED, many)):
        if not folder.exists():  # in a process of its own, which gives its memory back
            (process := multiprocessing.Process(target=simulate, args=(job, folder))).start()
            process.join()
    finding = many_ranks(few, many, root / "report.html").result["findings"][0]
    true_us = json.loads(many.with_suffix(".json").read_text())
    print(f"  Planted: compute on rank {SLOW_RANK}, with a gain of {true_us:.0f} us")
    print(f"  Found: {finding['cause']} on ranks {finding['ranks'][:10]}, with a gain of {finding['gain_us']:.0f} us")


def unrelated_traces(folder: Path, count: int) -> None:
    for number in range(count):
        start = number * 10**9
        save(folder / f"trace{number}.json", trace([step(0, start, 1000), kernel("gemm", start + 100, 500)]))


def windows(folder: Path, count: int) -> None:
    for number in range(0, 10 * count, 10):
        start = 1000 * number
        events = [step(number, start, 1000), kernel("gemm", start + 100, 300), collective(start + 500, 99, [0, 1])]
        save_ranks(folder / f"iteration_{number}", [events] * 2)


def groups(folder: Path, count: int) -> None:
    events = [step(0, 0, 100 * count)]
    events += [collective(100 * number, 50, range(4), group=str(number)) for number in range(count)]
    save_ranks(folder, [events] * 4)


def growth(_source: Path, _root: Path) -> None:
    for write in (unrelated_traces, windows, groups):
        seconds = []
        for count in (300, 300, 3000):  # the first loads the code
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), count)
                began = time.perf_counter()
                rankwise.analyze(folder, job=1, cache=False, workers=1)
                seconds.append(time.perf_counter() - began)
        print(f"3,000 {write.__name__}: {seconds[2]:.2f} s, or {seconds[2] / seconds[1]:.1f} times as long as 300")


PARTS = {"trace": one_trace, "ranks": grown_ranks, "simulated": simulated_ranks, "dask": on_dask, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="one step of a few ranks; default: a simulated job")
    parser.add_argument("--keep", type=Path, help="keep the grown jobs here, and reuse those already there")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, os.environ["RANKWISE_CACHE_DIR"] = options.keep or Path(scratch), f"{scratch}/cache"
        source = options.source or write_traces(Job(dp=8, layers=150, steps=1), root / "source", Style("none"))
        for name in options.only:
            PARTS[name](source, root)


if __name__ == "__main__":
    main()
