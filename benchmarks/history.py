"""`history check` and the dashboard on 5 million results in 10,000 series, beside DuckDB's own scan of the store.

    python -m benchmarks.history FOLDER

One series in a hundred has a planted regression of 5%, which is 5 times its noise.

Targets: 30 s for `check`, and 1 s for a page of the dashboard.
"""

import json
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from playwright.sync_api import sync_playwright

from benchmarks.change_points import NOISES
from rankwise.history.importers.record import ImportedFile, measured
from rankwise.history.origin import Setting
from rankwise.history.storage.rows import SCHEMA, Batch, digest, to_batch
from rankwise.history.storage.store import Store

MODELS, COMMITS = 2500, 500
METRICS = {"speedup": 1.5, "abs_latency": 40, "compilation_latency": 60, "dynamo_peak_mem": 8}
COMMAND = [sys.executable, "-m", "rankwise", "history"]


def fill(folder):
    """Returns the commit of each planted regression, by series."""
    random = np.random.default_rng(2026)
    labels = [
        {
            "model": f"model_{at // 4}",
            "suite": f"suite_{at // 4 % 5}",
            "dtype": ("amp", "bfloat16")[at % 2],
            "device": ("cuda", "cpu")[at // 2 % 2],
        }
        for at in range(MODELS)
    ]
    results = [measured(metric, [level], **own) for own in labels for metric, level in METRICS.items()]
    template = to_batch(ImportedFile("", results, []), Setting(), "").table
    noises = list(NOISES.values())
    factors = 1 + 0.01 * np.stack([noises[at % len(noises)](random, COMMITS) for at in range(len(results))])
    commits, planted = [digest(at, 40) for at in range(COMMITS)], {}
    for at in random.choice(len(results), len(results) // 100, replace=False):
        start = random.integers(20, COMMITS - 10)
        factors[at, start:] *= 1.05 if results[at].better == "lower" else 0.95
        planted[template["series"][at].as_py()] = start
    for at, commit in enumerate(commits):
        values, when = (
            template["value"].to_numpy() * factors[:, at],
            datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=at),
        )
        same = {"commit": commit, "branch": "main", "commit_time": when, "time": when, "batch": commit[:24]}
        columns = {name: template[name] for name in SCHEMA.names} | {
            name: pa.repeat(value, len(values)) for name, value in same.items()
        }
        columns |= {"value": values, "samples": pa.ListArray.from_arrays(np.arange(len(values) + 1), values)}
        Store(folder).add(Batch(commit[:24], pa.table(columns).cast(SCHEMA), []))
    return commits, planted


def timed(*arguments):
    began = time.perf_counter()
    done = subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    return time.perf_counter() - began, done.stdout


def check(store, commits, planted):
    began = time.perf_counter()
    duckdb.sql(
        "SELECT series, median(value) FROM read_parquet(?) GROUP BY series", params=[f"{store}/*/*.parquet"]
    ).fetchall()
    scan = time.perf_counter() - began
    seconds, printed = timed("check", "--store", store, "--json")
    found = {each["series"]["id"]: commits.index(each["commit"]) for each in json.loads(printed)["regressions"]}
    right = sum(abs(found.get(series, -9) - start) <= 2 for series, start in planted.items())
    print(f"check: {seconds:.1f} s, {seconds / scan:.0f} times a median of each series in DuckDB ({scan:.2f} s)")
    print(
        f"  {right} of {len(planted)} planted regressions placed within 2 commits, "
        f"{len(found.keys() - planted.keys())} false"
    )


def pages(address, views):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, query in views.items():
            times = []
            for _ in range(5):
                began = time.perf_counter()
                page.goto(address + query)
                page.wait_for_selector("main[data-ready] section")
                times.append(time.perf_counter() - began)
            print(f"  {name}: median {np.median(times):.2f} s, slowest {max(times):.2f} s")


def main(folder):
    store, site = folder / "store", folder / "site"
    commits, planted = fill(store)
    check(store, commits, planted)
    print(f"compact: {timed('compact', '--store', store)[0]:.1f} s")
    check(store, commits, planted)
    print(f"compare: {timed('compare', commits[-2], commits[-1], '--store', store)[0]:.1f} s")
    views = {
        "overview": "",
        "one model": "?model=model_7",
        "series": f"?series={next(iter(planted))}",
        "two commits": f"?base={commits[100]}&head={commits[-1]}",
    }
    began = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, "serve", "--store", store, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            print(f"serve: ready in {time.perf_counter() - began:.1f} s")
            pages(address, views)
        finally:
            server.terminate()
    print(f"dashboard: written in {timed('dashboard', '-o', site, '--store', store)[0]:.1f} s")
    pages((site / "index.html").absolute().as_uri(), views)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
