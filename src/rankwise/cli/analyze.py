"""`rankwise analyze`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Html, Job, Json, NoCache, Scheduler, StepMarker, Traces, Verbose, Workers, reading
from rankwise.cli.verbs import wrote

_FABRIC = "Set the transfers against this result of rankwise bench or nccl-tests. Repeatable."
_EXPORT = "Write the tables of events, collectives, steps and kernels into this folder."


def analyze(
    traces: Traces,
    as_json: Json = False,
    verbose: Verbose = False,
    html: Html = None,
    export: Annotated[str | None, typer.Option(metavar="DIR", help=_EXPORT)] = None,
    export_format: Annotated[
        str, typer.Option("--export-format", "--format", metavar="FORMAT", help="parquet or csv.")
    ] = "parquet",
    fabric: Annotated[list[str] | None, typer.Option(metavar="FILE", help=_FABRIC)] = None,
    job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Name the ranks that hold a job back, why, and the gain.

    Example: rankwise analyze traces --html report.html
    """
    from rankwise.core.terminal import show
    from rankwise.report.analyze import render

    if export is not None:
        from rankwise.report.export import writer_for

        writer_for(export_format)  # fails now, and not after a long analysis
    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.analyze(traces, job=job, fabric=fabric, **options)
    try:
        if html is not None:
            result.write_html(html)
        if export is not None:
            result.export(export, export_format)
    finally:
        show(result, None if as_json else render(result, verbose))
    wrote(html, export)
