"""`rankwise timeline`"""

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
    Verbose,
    Workers,
    reading,
)
from rankwise.core.ranges import parse_numbers
from rankwise.core.text import count, numbered

_OUTPUT = "Where to write it. A name that ends in .gz is gzipped."
_RANKS = "Ranks to keep, such as 0-3,8, or all. Default: in a large job, the culprits and a few peers."
_STEPS = "Steps to keep, such as 10-12, or all. Default: as many as a viewer can open."


def timeline(
    traces: Traces,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT)] = "merged.json.gz",
    ranks: Annotated[str | None, typer.Option("--ranks", metavar="RANKS", help=_RANKS)] = None,
    steps: Annotated[str | None, typer.Option("--steps", metavar="STEPS", help=_STEPS)] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    job: Job = None,
    step_marker: StepMarker = None,
    workers: Workers = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Merge the ranks into one trace for Perfetto, on one clock.

    Example: rankwise timeline traces -o merged.json.gz --ranks 0-3
    """
    from rankwise.core.terminal import Text, show, warning_blocks

    kept_ranks, kept_steps = (
        None if text in (None, "all") else parse_numbers(str(text), flag)
        for text, flag in ((ranks, "--ranks"), (steps, "--steps"))
    )
    with reading(step_marker, workers, no_cache, scheduler) as options:
        result = rankwise.analyze(traces, job=job, **options)
    every_step = [step.number for rank in result.ranks for step in rank.steps]
    written = result.write_timeline(
        output,
        ranks=[rank.rank for rank in result.ranks] if ranks == "all" else kept_ranks,
        steps=every_step if steps == "all" and every_step else kept_steps,
    )
    held = numbered("rank", written.ranks) + (f" in {numbered('step', written.steps)}" if written.steps else "")
    blocks = [
        Text(
            f"Wrote {output}: {count(written.slices, 'event')} of {held}. Open it at https://ui.perfetto.dev.",
            bold=True,
        )
    ]
    if (ranks is None and len(written.ranks) < len(result.ranks)) or (steps is None and written.steps):
        blocks.append(Text("It is cut down so that the viewer can open it. Choose otherwise with --ranks and --steps."))
    fields = {"schema": 1, "verdict": blocks[0].text, **written._asdict(), "warnings": result.warnings}
    show(fields, None if as_json else [*blocks, *warning_blocks(result.warnings, None if verbose else 3)])
