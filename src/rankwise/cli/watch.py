"""`rankwise watch`"""

import os
import shlex
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rankwise.cli.options import Verbose, parse_share
from rankwise.cli.record import StepFunction, exit_as_the_job_did, show_analysis
from rankwise.cli.verbs import complain
from rankwise.core.errors import RankwiseError
from rankwise.records.plan import WatchSettings
from rankwise.records.run_folder import absolute
from rankwise.records.step_log import STEPS

_DEFAULT_FOLDER = "run"
_START_S = 5.0  # how long a job that is being started is given to make its folder
_STATUS_S = 30.0  # between lines of status, where the output is no terminal
_HOME, _CLEAR_BELOW = "\x1b[H", "\x1b[J"

_TARGET = "The job, after --, as you would start it. Or the folder of a job that is being watched."
_ON_ALERT = "Run this shell command for each alert, with its JSON on standard input."
_STALL_TIMEOUT = "Raise no_progress after this long. By default it follows from the steps, and is at least 30."
_JSON = "For a job, print its analysis as JSON at the end. For a folder, print a line of JSON for each alert."


def watch(
    target: Annotated[list[str], typer.Argument(metavar="-- COMMAND | DIR", help=_TARGET)],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="Where the job's files go.")
    ] = None,
    on_alert: Annotated[str | None, typer.Option(metavar="COMMAND", help=_ON_ALERT)] = None,
    profile_budget: Annotated[str, typer.Option(metavar="SHARE", help="The most that profiles may cost.")] = "1%",
    stall_timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help=_STALL_TIMEOUT)] = None,
    prometheus: Annotated[str | None, typer.Option(metavar="DIR", help="Keep metrics here, for node_exporter.")] = None,
    step_function: StepFunction = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON)] = False,
    verbose: Verbose = False,
) -> None:
    """Catch a slowdown in a running job, and diagnose it.

    Examples:
      rankwise watch -o run -- torchrun --nproc-per-node 2 train.py
      rankwise watch run
    """
    is_folder = output is None and len(target) == 1 and "--" not in sys.argv
    is_folder = is_folder and (Path(target[0]).is_dir() or not (shutil.which(target[0]) or target[0].endswith(".py")))
    name = target[0] if is_folder else output or _DEFAULT_FOLDER
    settings = WatchSettings(
        folder=absolute(name),
        on_alert=on_alert,
        profile_budget=parse_share(profile_budget, "--profile-budget"),
        stall_timeout_s=stall_timeout,
        prometheus=prometheus and absolute(prometheus),
        is_of_a_launch=not is_folder,
    )
    if not is_folder:
        _launch(target, settings, name, step_function, as_json, verbose)
    elif step_function:
        raise RankwiseError("--step-function is for starting a job. Give it with -o DIR -- COMMAND.")
    else:
        _follow(settings, name, as_json)


def _launch(
    command: list[str], settings: WatchSettings, name: str, step_function: str | None, as_json: bool, verbose: bool
) -> None:
    import rankwise
    from rankwise.capture.launch import run_recorded

    plan = replace(settings.plan(), step_function=step_function, launch=os.urandom(8).hex(), python=sys.executable)
    status = run_recorded(command, plan, stdout=sys.stderr if as_json else None, watch=settings)
    try:
        if not any(Path(settings.folder, STEPS).glob("*.steps")):
            if status == 0:
                raise RankwiseError(
                    "Nothing was watched here: no process joined a process group or took a step. The job must run "
                    "Python 3.10 or later without -I, -E or -S, and keep PYTHONPATH. Else use rankwise.watch()."
                )
        elif os.environ.get("SLURM_PROCID", "0") == "0":
            result = rankwise.analyze(settings.folder)
            if status == 0 and not result.steps:
                complain("No steps were found. Name a function that makes one step with --step-function.")
            if result.steps or result.findings or as_json:
                show_analysis(result, f"rankwise analyze {shlex.quote(name)} --html run.html", as_json, verbose)
    except RankwiseError as error:  # the exit status is the job's
        complain(error)
    exit_as_the_job_did(status)


def _follow(settings: WatchSettings, name: str, as_json: bool) -> None:
    from rankwise.core.terminal import Text, show, show_verbatim, to_json
    from rankwise.live import view
    from rankwise.live.snapshot import read_alerts
    from rankwise.live.watcher import Watcher

    folder = _watched_folder(Path(settings.folder), name)
    is_live = sys.stdout.isatty() and not as_json and os.environ.get("TERM") != "dumb"
    news, status_due, snapshot = read_alerts(folder), 0.0, None
    for update in Watcher(settings, complain).updates():
        news, snapshot, is_new = news + update.changed, update.snapshot, update.snapshot is not snapshot
        if as_json:
            for alert in news:
                show_verbatim(to_json(alert, compact=True))
        elif is_live and snapshot and is_new:
            print(_HOME + _CLEAR_BELOW, end="")
            show(snapshot, view.render(snapshot))
        elif not is_live:
            show(None, [Text(view.alert_news(alert)) for alert in news])
            if snapshot and time.monotonic() >= status_due and snapshot.run.state == "running":
                status_due = time.monotonic() + _STATUS_S
                show(None, [Text(view.status_line(snapshot))])
        news = []
    if snapshot and not (is_live or as_json):
        show(snapshot, view.render(snapshot))


def _watched_folder(folder: Path, name: str) -> Path:
    deadline = time.monotonic() + _START_S
    while not (folder / STEPS).is_dir():
        if time.monotonic() > deadline or folder.is_file():
            problem = "holds no step records" if folder.exists() else "does not exist"
            raise RankwiseError(
                f"{name} {problem}. Start the job with: rankwise watch -o {shlex.quote(name)} -- torchrun ..."
            )
        time.sleep(0.1)
    return folder
