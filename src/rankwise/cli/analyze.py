"""`rankwise analyze`"""

import rankwise
from rankwise.cli.options import Job, Json, StepMarker, Traces, Verbose, Workers, progress_bar


def analyze(
    traces: Traces,
    as_json: Json = False,
    verbose: Verbose = False,
    job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
) -> None:
    """Name the ranks that hold a job back, why, and the gain."""
    from rankwise.report.analyze import render
    from rankwise.report.output import show

    with progress_bar() as progress:
        result = rankwise.analyze(traces, job=job, step_marker=step_marker, workers=workers, progress=progress)
    show(result, None if as_json else render(result, verbose))
