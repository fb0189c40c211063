"""`rankwise history add` and `run`"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli.history.options import Store, needs_extra, pairs
from rankwise.cli.options import Json, Verbose
from rankwise.cli.verbs import complain
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing, printable

_LABEL = "Sets backend, mode or arch, or adds a parameter, as in batch_size=8. Repeatable."
_SERVER = "Upload to this `history serve`, with the token in RANKWISE_TOKEN, in place of a store."
_MOST_PROBLEMS = 20

_Commit = Annotated[str | None, typer.Option(metavar="SHA", help="Default: from the file, the CI service or git.")]
_Branch = Annotated[str | None, typer.Option(metavar="NAME", help="Default: from the file, the CI service or git.")]
_Labels = Annotated[list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help=_LABEL)]
_Private = Annotated[bool, typer.Option("--private", help="Keep the results out of pages, exports and comments.")]
_Server = Annotated[str | None, typer.Option(metavar="URL", help=_SERVER)]
_Name = Annotated[str | None, typer.Option(metavar="NAME", help="In place of what the file says.")]


def add(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Results, folders or globs, or - for a pipe.")],
    store: Store = None,
    commit: _Commit = None,
    branch: _Branch = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Default: the CI service's.")] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", min=1, help="Of that run.")] = None,
    when: Annotated[str | None, typer.Option("--time", metavar="ISO", help="When it was measured.")] = None,
    suite: _Name = None,
    model: _Name = None,
    dtype: _Name = None,
    device: _Name = None,
    label: _Labels = None,
    private: _Private = False,
    server: _Server = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Store benchmark results. Exits with 2 if a record is bad, after storing the others.

    Example: rankwise history add results.json --store s3://bucket/history
    """
    needs_extra()
    from rankwise.core.terminal import show
    from rankwise.history import api
    from rankwise.history.render.text import render_added

    named = {"suite": suite, "model": model, "dtype": dtype, "device": device}
    labels = pairs(label, "--label", "batch_size=8") | {name: value for name, value in named.items() if value}
    result = api.add(
        files,
        store,
        commit=commit,
        branch=branch,
        run=run,
        attempt=attempt,
        time=when,
        labels=labels,
        private=private,
        server=server,
    )
    show(result, None if as_json else render_added(result, verbose))
    shown = result.problems if verbose else result.problems[:_MOST_PROBLEMS]
    for problem in shown:
        complain(printable(problem.message))
    if len(shown) < len(result.problems):
        complain(f"{len(result.problems) - len(shown):,} more are shown with --verbose.")
    raise typer.Exit(2 if result.problems else 0)


def run(
    suite: Annotated[str, typer.Argument(metavar="SUITE", help="A TOML file.")],
    store: Store = None,
    only: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this job; * is wild. Repeatable.")] = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first job that fails.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs, and say which fit this machine.")] = False,
    github_matrix: Annotated[
        bool, typer.Option("--github-matrix", help="Print the matrix for GitHub Actions.")
    ] = False,
    logs: Annotated[str, typer.Option(metavar="DIR", help="Where the jobs' logs and outputs go.")] = ".rankwise/runs",
    commit: _Commit = None,
    branch: _Branch = None,
    label: _Labels = None,
    private: _Private = False,
    server: _Server = None,
    as_json: Json = False,
) -> None:
    """Run the jobs of a suite that fit this machine, and store their results. Exits with 1 if one fails.

    Example: rankwise history run suite.toml, where that holds:
      [matrix]
      model = ["small", "large"]
      device = ["cpu", "cuda"]
      [[benchmark]]
      name = "train"
      command = "python bench.py --model {model} --device {device} --output {output}"
    """
    needs_extra("psutil")
    from fnmatch import fnmatchcase

    from rankwise.core.terminal import Text, TextTable, show
    from rankwise.history.api import setting_for
    from rankwise.history.results import Outcome
    from rankwise.history.suite import plan
    from rankwise.history.suite.run import SuiteRunner
    from rankwise.node import inventory

    whole = plan.read_plan(suite)
    jobs = [
        job for job in whole.jobs if not only or any(fnmatchcase(job.id, each.replace("[", "[[]")) for each in only)
    ]
    if not jobs:
        raise RankwiseError(
            f"No job is named {listing(only or [])}. There are {listing([job.id for job in whole.jobs])}."
        )
    if github_matrix:
        print(json.dumps(plan.github_matrix(jobs)))
        return
    if dry_run:
        machine = inventory()
        rows = [{"id": job.id, "unfit": plan.unfit(job, machine)} for job in jobs]
        verdict = f"{sum(not each['unfit'] for each in rows)} of {count(len(rows), 'job')} would run here."
        table = TextTable("Jobs", ("<id", "<why not"), [list(each.values()) for each in rows])
        show({"schema": 1, "verdict": verdict, "jobs": rows}, None if as_json else [Text(verdict, bold=True), table])
        return

    def report(job: Outcome) -> None:
        facts = [f"{job.seconds:.1f} s", count(job.results, "result")] * (job.status == "ok")
        facts += [job.reason] * bool(job.reason)
        facts += [count(job.attempts, "attempt")] * (job.attempts > 1)
        facts += [f"see {job.log}"] * (job.status != "ok" and job.log is not None)
        print(
            printable(f"{job.status:<8} {job.id}: {'; '.join(facts)}"),
            file=sys.stderr if as_json else sys.stdout,
            flush=True,
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job, too, ends its processes
    setting = setting_for(commit, branch, None, None, None, pairs(label, "--label", "batch_size=8"), private)
    folder = Path(logs, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    result = SuiteRunner(setting, store, server, folder, report).run(jobs, fail_fast or whole.fail_fast)
    show(result, None if as_json else [Text(result.verdict, bold=True)])
    none_of_those_asked = bool(only) and all(each.status == "unfit" for each in result.jobs)
    raise typer.Exit(int(not result.passed or none_of_those_asked))
