"""`rankwise what-if`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import (
    Job,
    Json,
    NoCache,
    Scheduler,
    StepMarker,
    Traces,
    Workers,
    parse_numbers,
    reading,
)

_KERNELS = "Speed up the kernels whose names hold this. * and ? are wildcards. May be repeated."
_GROUP = "Speed up a group's transfers: its ranks (0-3), its name, data, tensor, pipeline, expert or all."


def what_if(
    traces: Traces,
    like_peers: Annotated[
        str, typer.Option(metavar="RANKS", help="Make these ranks (2 or 0-3,8) like their peers.")
    ] = "",
    kernels: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_KERNELS)] = None,
    group: Annotated[str, typer.Option("--group", metavar="GROUP", help=_GROUP)] = "",
    speedup: Annotated[float, typer.Option(metavar="TIMES", help="How many times as fast those become.")] = 2.0,
    as_json: Json = False,
    job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Predict the step time after a change of your choice.

    Example: rankwise what-if traces --kernels gemm --speedup 1.5
    """
    from rankwise.core.terminal import show
    from rankwise.report.what_if import render

    # PyTorch names groups with single numbers, and no group has a single rank.
    lists_ranks = not group.strip("0123456789,-[] ") and any(mark in group for mark in ",- ")
    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.what_if(
            traces,
            like_peers=parse_numbers(like_peers, "--like-peers") if like_peers else (),
            kernels=kernels or (),
            group=parse_numbers(group, "--group") if lists_ranks else group,
            speedup=speedup,
            job=job,
            **options,
        )
    show(result, None if as_json else render(result))
