"""`rankwise record` and `rankwise request`"""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise.cli.options import Json, Verbose
from rankwise.cli.verbs import complain
from rankwise.core.errors import RankwiseError
from rankwise.records.plan import DEFAULT_SKIP, DEFAULT_STEPS, RecordingPlan, WindowRequest
from rankwise.records.run_folder import STARTUP, absolute, trace_path

if TYPE_CHECKING:
    from rankwise.analysis.results import AnalysisData

_Steps = typer.Option(metavar="N", help="Steps in a window.")
_JSON = "Print the analysis as JSON, and send what the job prints to standard error."
_DEVICE_TIMES = "Time NCCL's collectives on the device for the whole run. This can slow a job."
_Shapes = Annotated[bool, typer.Option("--shapes", help="Add each operator's shapes.")]
_Stacks = Annotated[bool, typer.Option("--stacks", help="Add Python's calls.")]
_Memory = Annotated[bool, typer.Option("--memory", help="Add allocations with their stacks, for rankwise memory.")]
StepFunction = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Each call of this function or method is a step.")
]
_PROMETHEUS = "Keep each rank's collective latencies in this folder, for node_exporter."


def record(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The job, as you would start it.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")] = "traces",
    skip: Annotated[int, typer.Option(metavar="N", help="Steps before the window.")] = DEFAULT_SKIP,
    steps: Annotated[int, _Steps] = DEFAULT_STEPS,
    every: Annotated[int | None, typer.Option(metavar="N", help="Start a window every N steps.")] = None,
    on_request: Annotated[bool, typer.Option("--on-request", help="Start none until `rankwise request` asks.")] = False,
    shapes: _Shapes = False,
    stacks: _Stacks = False,
    memory: _Memory = False,
    threads: Annotated[bool, typer.Option("--threads", help="Add the job's helper threads.")] = False,
    collectives_only: Annotated[
        bool, typer.Option("--collectives-only", help="Run no profiler: only time the collectives.")
    ] = False,
    prometheus: Annotated[str | None, typer.Option(metavar="DIR", help=_PROMETHEUS)] = None,
    device_times: Annotated[bool, typer.Option("--device-times", help=_DEVICE_TIMES)] = False,
    step_function: StepFunction = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON)] = False,
    verbose: Verbose = False,
) -> None:
    """Profile an unmodified job on every rank.

    Example: rankwise record -o traces -- torchrun --nproc-per-node 2 train.py
    """
    from rankwise.capture.launch import run_recorded

    if collectives_only and any((every, on_request, shapes, stacks, memory, threads)):
        raise RankwiseError(
            "--collectives-only runs no profiler, so it takes no option for one. Without it, you get both."
        )
    plan = RecordingPlan(
        folder=absolute(output),
        skip=skip,
        steps=steps,
        every=every,
        on_request=on_request,
        shapes=shapes,
        stacks=stacks,
        memory=memory,
        threads=threads,
        collectives_only=collectives_only,
        prometheus=prometheus and absolute(prometheus),
        device_times=device_times,
        step_function=step_function,
        launch=os.urandom(8).hex(),
        python=sys.executable,
    )
    status = run_recorded(command, plan, stdout=sys.stderr if as_json else None)
    try:
        _report(output, plan, status, as_json, verbose)
    except RankwiseError as error:  # the exit status is the job's
        complain(error)
    exit_as_the_job_did(status)


def exit_as_the_job_did(status: int) -> None:
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # so that a shell's loop ends as it would have
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)


def show_analysis(result: "AnalysisData", for_more: str, as_json: bool, verbose: bool) -> None:
    """After what the job has printed."""
    from rankwise.core.terminal import Text, show
    from rankwise.report.analyze import render

    more = [] if verbose else [Text(), Text(f"For more: {for_more}")]
    show(result, None if as_json else [Text(), *render(result, verbose), *more])


def _report(output: str, plan: RecordingPlan, status: int, as_json: bool, verbose: bool) -> None:
    from rankwise.capture.recorded import what_was_recorded

    found, folder = what_was_recorded(plan), shlex.quote(output)
    if not found.ranks and (Path(plan.folder) / STARTUP).is_dir():
        raise RankwiseError(
            f"The job ended before it had a process group. For where its ranks were: rankwise hang {folder}"
        )
    if not found.ranks:
        if status == 0:
            if plan.step_function:
                raise RankwiseError(
                    f"Nothing was recorded here: no process called {plan.step_function} over {plan.skip} times. It "
                    "must be a plain function or method, named by the module or script that defines it."
                )
            raise RankwiseError(
                "Nothing was recorded here: no process joined a process group or took enough steps. The job must "
                "run Python 3.10 or later without -I, -E or -S, and keep PYTHONPATH. Else use rankwise.profile()."
            )
    elif status and 0 in found.ranks:
        raise RankwiseError(f"The job did not end well. For who stopped first: rankwise hang {folder}")
    elif not status and found.whole:
        import rankwise

        result = rankwise.analyze(plan.folder)
        if not (found.traced or plan.collectives_only or plan.on_request or plan.step_function or result.steps):
            complain(
                "No steps were found to profile. They end with an optimiser's step, else a backward pass, else a "
                "model's call. Name a function that makes one step with --step-function."
            )
        show_analysis(result, f"rankwise analyze {folder} --verbose", as_json, verbose)
    elif 0 in found.ranks:
        complain(f"Once every rank's files are in one folder: rankwise analyze {folder}")


def request(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the job records to.")],
    steps: Annotated[int | None, _Steps] = None,
    shapes: _Shapes = False,
    stacks: _Stacks = False,
    memory: _Memory = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for an answer.")] = 90,
    as_json: Json = False,
) -> None:
    """Start a window in a running job that is being recorded.

    Example: rankwise request traces --steps 10 --stacks
    """
    from rankwise.capture.asking import request_window
    from rankwise.core.terminal import show_verdict
    from rankwise.core.text import numbered

    window = request_window(folder, WindowRequest(steps, shapes, stacks, memory), timeout)
    place = str(trace_path(folder, window.start, rank=0).parent)
    verdict = f"Every rank will record {numbered('step', window)} into {place}."
    show_verdict(verdict, as_json, path=place, first_step=window.start, steps=len(window))
