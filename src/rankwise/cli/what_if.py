"""`rankwise what-if`"""

from itertools import product
from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import (
    Html,
    Job,
    Json,
    NoCache,
    Scheduler,
    StepMarker,
    Traces,
    Workers,
    reading,
)
from rankwise.cli.verbs import write_and_show
from rankwise.core.ranges import parse_numbers

_KERNELS = "Speed up the kernels whose names hold this. * and ? are wildcards. May be repeated."
_GROUP = "Speed up a group's transfers: its ranks (0-3), its name, data, tensor, pipeline, expert or all."
_DATA_PARALLEL = "This many data-parallel ranks, each with the same batch."
_BANDWIDTH = "A group's transfers at this bus bandwidth, such as data=50GB/s. May be repeated."
_FABRIC = "Take transfer times from these results of `rankwise bench --json` or nccl-tests."
_OVERLAP = "Hide a group's collectives as far as their dependencies allow."
_MOVE_LAYERS = "Move N layers from one pipeline stage to another. Stages count from 0. May be repeated."

_Several = list[str] | None


def what_if(
    traces: Traces,
    like_peers: Annotated[
        str, typer.Option(metavar="RANKS", help="Make these ranks (2 or 0-3,8) like their peers.")
    ] = "",
    kernels: Annotated[_Several, typer.Option(metavar="PATTERN", help=_KERNELS)] = None,
    group: Annotated[str, typer.Option("--group", metavar="GROUP", help=_GROUP)] = "",
    speedup: Annotated[float, typer.Option(metavar="TIMES", help="How many times as fast those become.")] = 2.0,
    data_parallel: Annotated[_Several, typer.Option(metavar="N", help=_DATA_PARALLEL)] = None,
    bandwidth: Annotated[_Several, typer.Option(metavar="GROUP=RATE", help=_BANDWIDTH)] = None,
    fabric: Annotated[_Several, typer.Option(metavar="FILE", help=_FABRIC)] = None,
    bucket_mb: Annotated[_Several, typer.Option(metavar="N", help="DDP's bucket_cap_mb.")] = None,
    overlap: Annotated[_Several, typer.Option(metavar="GROUP", help=_OVERLAP)] = None,
    microbatches: Annotated[
        _Several, typer.Option(metavar="N", help="Micro-batches a step, of the recorded size.")
    ] = None,
    schedule: Annotated[_Several, typer.Option(metavar="NAME", help="gpipe, 1f1b or interleaved.")] = None,
    move_layers: Annotated[_Several, typer.Option(metavar="FROM:TO:N", help=_MOVE_LAYERS)] = None,
    as_json: Json = False,
    html: Html = None,
    job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Predict the step time after a change of your choice. Several values, such as 16,32,64, give a table.

    Example: rankwise what-if traces --kernels gemm --speedup 1.5
    """
    from rankwise.analysis.plan.sweeps import move_choices
    from rankwise.report.what_if import render

    # The moves of repeated options are made together.
    moves = [
        "+".join(str(move) for choice in choices for move in choice)
        for choices in product(*map(move_choices, move_layers or ()))
    ]
    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.what_if(
            traces,
            like_peers=parse_numbers(like_peers, "--like-peers") if like_peers else (),
            kernels=kernels or (),
            group=group,
            speedup=speedup,
            data_parallel=data_parallel,
            bandwidth=bandwidth,
            fabric=fabric,
            bucket_mb=bucket_mb,
            overlap=overlap or (),
            microbatches=microbatches,
            schedule=schedule,
            move_layers=moves,
            job=job,
            **options,
        )
    write_and_show(result, html, None if as_json else render(result))
