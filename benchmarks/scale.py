"""Memory and time on one 3 GB trace and on 1,024 ranks, the cache, and the page. Needs Linux and Chromium.

python -m benchmarks.scale [SOURCE] [--keep FOLDER]
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.grow import grow, read
from benchmarks.speed import RANKWISE
from tests.simulator import Job, Style, write_traces


def analyse(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak of all its processes' resident memory in MB, sampled every 20 ms."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([RANKWISE, "analyze", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit("rankwise failed.")
    return time.perf_counter() - began, peak / 1e6


def open_page(path: Path) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto(path.absolute().as_uri())
        page.wait_for_selector("#missing")
        page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="one step of a few ranks; default: a simulated job")
    parser.add_argument("--keep", type=Path, help="keep the grown jobs here, and reuse those already there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, os.environ["RANKWISE_CACHE_DIR"] = options.keep or Path(scratch), f"{scratch}/cache"
        source = options.source or write_traces(Job(dp=8, layers=150, steps=1), root / "source", Style("none"))
        times = round(3e9 / len(read(min(source.glob("*.json*")))))
        long, small, large = (
            folder if (folder := root / f"{ranks}x{turns}").exists() else grow(source, folder, ranks, turns)
            for ranks, turns in ((1, times), (64, 10), (1024, 10))
        )
        runs = {
            "One trace of 3 GB": analyse(long, "--no-cache"),
            "64 ranks": analyse(small, "--no-cache"),
            "1,024 ranks": analyse(large, "--json"),
            "1,024 ranks again, from the cache": analyse(large, "--json"),
            "The same, with --html": analyse(large, "--html", root / "report.html"),
        }
        print("| Run | Seconds | All processes, MB |\n|---|---|---|")
        for name, (seconds, megabytes) in runs.items():
            print(f"| {name} | {seconds:.1f} | {megabytes:,.0f} |")
        _, few, many, again, _ = (seconds for seconds, _ in runs.values())
        print(f"\nTime per rank at 1,024 ranks over that at 64: {many / 1024 / (few / 64):.2f}")
        print(f"The second run is {many / again:.1f} times as fast.")
        page = root / "report.html"
        print(f"The page has {page.stat().st_size / 1e6:.1f} MB and opens in {open_page(page):.2f} s.")


if __name__ == "__main__":
    main()
