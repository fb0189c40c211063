"""Saves what every command prints and writes for fixed inputs, to show that a refactoring changes nothing.

    python -m tests.outputs INPUTS BEFORE     # makes the inputs, if that folder is not there yet
    python -m tests.outputs INPUTS AFTER
    diff -r BEFORE AFTER

Further arguments are patterns that choose among the commands, such as `simulated/*` or `*/*-analyze-json`. The public
data is used where it is present.
"""

import gzip
import os
import re
import shutil
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from rankwise.cli.main import main
from tests import long_runs
from tests.commands import COMMANDS
from tests.histories import noisy, plant
from tests.simulator import write_traces
from tests.simulator.cases import faulty_case, healthy_case

ROOT = Path(__file__).parents[1]
PUBLIC = Path(os.environ.get("RANKWISE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
FAULTY_SEEDS, HEALTHY_SEEDS = range(38), range(1000, 1008)


def make_inputs(folder):
    for make, seeds in ((faulty_case, FAULTY_SEEDS), (healthy_case, HEALTHY_SEEDS)):
        for seed in seeds:
            case = make(seed)
            write_traces(case.job, folder / "simulated" / str(seed), case.style)
    for name, late in (("late", (1,)), ("healthy", ())):
        long_runs.write(long_runs.Run(late=late), folder / "long" / name)
    shutil.copytree(ROOT / "examples/slow_loader", folder / "simulated/slow_loader")
    shutil.copytree(ROOT / "tests/released/d222e43", folder / "released")
    levels = {"slower": [(10, 15), (12, 15)], "faster": [(10, 20), (8, 10)], "steady": [(10, 30)]}
    plant(
        {name: noisy(*parts) for name, parts in levels.items()} | {"broken": [1] * 25 + ["OOM"] * 5},
        store=folder / "store",
    )


def trace_commands(traces, in_full):
    job = [traces, "--job", "1", "--workers", "1"]
    yield "analyze", ["analyze", *job, "--verbose"]
    yield "analyze-json", ["analyze", *job, "--json"]
    yield "what-if", ["what-if", *job, "--like-peers", "0", "--json"]
    yield "what-if-kernels", ["what-if", *job, "--kernels", "*", "--group", "all"]
    if in_full:
        yield "pages", ["analyze", *job, "--html", "report.html", "--export", "tables", "--format", "csv"]
        yield "ops", ["ops", *job, "--verbose"]
        yield "ops-json", ["ops", *job, "--json"]
        yield "timeline", ["timeline", *job, "-o", "merged.json"]


def simulated(inputs):
    jobs = sorted((inputs / "simulated").iterdir())
    for at, traces in enumerate(jobs):
        yield from ((f"{traces.name}-{name}", words) for name, words in trace_commands(traces, in_full=at % 4 == 0))
    for before, after in zip(jobs[::4], jobs[1::4], strict=False):
        yield f"{before.name}-diff", ["diff", before, after, "--verbose", "--html", "diff.html"]
        yield f"{before.name}-diff-json", ["diff", before, after, "--json"]


def public(_inputs):
    for traces in sorted(path for path in PUBLIC.glob("traces/*") if path.is_dir()):
        yield from ((f"{traces.name}-{name}", words) for name, words in trace_commands(traces, in_full=True))
    for fabric in PUBLIC.glob("collective-benchmarks"):
        yield "fabric", ["analyze", PUBLIC / "traces/param-dlrm-8rank", "--fabric", fabric]


def others(inputs):
    for path in COMMANDS:
        yield f"help-{'-'.join(path)}", [*path, "--help"]
    store = ["--store", inputs / "store"]
    commands = {
        "check": ["history", "check", *store, "--verbose"],
        "compare": ["history", "compare", "c10", "c29", *store],
        "query": ["history", "query", "SELECT model, count(*) FROM results GROUP BY 1 ORDER BY 1", *store],
        "export": ["history", "export", "-o", "all.csv", *store],
        "checkpoint": ["checkpoint", "inspect", inputs / "released/checkpoints/step-10"],
        "recording": ["analyze", inputs / "released/recording"],
        "no-hang": ["hang", inputs / "released/recording"],
        "no-traces": ["ops", inputs / "long/late"],
        **{f"long-{path.name}": ["analyze", path] for path in (inputs / "long").iterdir()},
        **{f"hang-{path.name}": ["hang", path] for path in PUBLIC.glob("hangs/*")},
        **{f"logs-{path.name}": ["logs", path] for path in PUBLIC.glob("ci-logs/*")},
        **{
            f"add-{path.name}": ["history", "add", path, "--store", "memory://store", "--commit", "a", "--verbose"]
            for path in (*PUBLIC.glob("results/*"), *PUBLIC.glob("collective-benchmarks"))
        },
    }
    for name, words in commands.items():
        yield name, words
        yield f"{name}-json", [*words, "--json"]
    yield "dashboard", ["history", "dashboard", "-o", "site", *store]


def run(words, folder):
    """In a forked process, so that it need not import everything again."""
    folder.mkdir(parents=True)
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.chdir(folder)
    sys.argv, sys.stdout = ["rankwise", *map(str, words)], Path("printed").open("w")  # noqa: SIM115
    sys.stderr = sys.stdout
    try:
        main()
    except SystemExit as ending:
        print("exit status", ending.code)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def without_what_varies(folder):
    """The time of a site's build, and the scripts of a page, which are code."""
    for path in (path for path in folder.rglob("*") if path.suffix in (".html", ".js")):
        text = re.sub(r'"stamp":"[^"]*"', "", path.read_text())
        path.write_text(re.sub(r"(?s)<script>.*?</script>|<style>.*?</style>|'sha256-[^']*'", "", text))
    for path in folder.rglob("*.gz"):
        path.write_bytes(gzip.decompress(path.read_bytes()))


def save_outputs(inputs, outputs, patterns):
    shutil.rmtree(outputs, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(RANKWISE_CACHE_DIR=cache, COLUMNS="120", GIT_DIR=cache)
        for group in (simulated, public, others):
            for name, words in group(inputs):
                if any(fnmatch(f"{group.__name__}/{name}", pattern) for pattern in patterns):
                    run(words, outputs / group.__name__ / name)
    without_what_varies(outputs)


if __name__ == "__main__":
    inputs, outputs = (Path(argument).resolve() for argument in sys.argv[1:3])
    if not inputs.exists():
        make_inputs(inputs)
    for module in ("rankwise.pipeline.api", "rankwise.history.api"):  # once, and not for each command
        import_module(module)
    save_outputs(inputs, outputs, sys.argv[3:] or ["*"])
