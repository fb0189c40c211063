"""`rankwise diff`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Html, Job, Json, NoCache, Scheduler, StepMarker, Verbose, Workers, parse_share, reading
from rankwise.cli.verbs import complain, write_and_show

_FAIL_ABOVE = "Exit with status 1 if the step is slower by more than this, such as 5%, and by more than the noise."


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The earlier run: a folder, file or quoted glob.")],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The later run.")],
    fail_above: Annotated[str | None, typer.Option(metavar="PERCENT", help=_FAIL_ABOVE)] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    html: Html = None,
    before_job: Job = None,
    after_job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Say whether the step time changed between two runs, and where.

    Example: rankwise diff before after --fail-above 5%
    """
    from rankwise.report.diff import render

    limit = None if fail_above is None else parse_share(fail_above, "--fail-above")
    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.diff(before, after, before_job=before_job, after_job=after_job, **options)
    write_and_show(result, html, None if as_json else render(result, verbose))
    if limit is None:
        return
    failed = False
    for index, kind in enumerate(result.step_kinds):
        # Besides the main kind, which comes first, one that has too few steps to show its noise fails nothing.
        if kind.change_share <= limit or (index and kind.significant is None):
            continue
        subject = f"{kind.name or ''} step".strip() if result.before.steps else "trace"
        over = f"The {subject} is {kind.change_share:.1%} slower, above the limit of {limit * 100:g}%"
        if kind.significant is False:
            complain(f"{over}, but that is within the noise, so it passes. Record more steps to settle it.")
        else:
            complain(f"{over}.")
            failed = True
    if failed:
        raise typer.Exit(1)
