"""Options that several verbs share."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise.core.errors import RankwiseError

if TYPE_CHECKING:
    from rankwise.pipeline.api import ReadingOptions

Traces = Annotated[
    list[str], typer.Argument(metavar="TRACES", help="Folders, files, globs or URLs of profiler traces.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print everything, with the full tables.")]
Job = Annotated[int | None, typer.Option(metavar="N", help="Which job to take, where the traces hold several.")]
StepMarker = Annotated[
    str | None, typer.Option(metavar="NAME", help="The annotation that spans each step, if not ProfilerStep.")
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Files to read at once. Default: one per core.")]

Html = Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page that works offline.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither reuse nor keep rank summaries.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Read the files on this Dask cluster.")]

_ERASE_THE_BAR = "\r\x1b[K\x1b[?25h"  # and show the cursor, which the bar hides


def parse_share(text: str, option: str) -> float:
    found = re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*(%?)\s*", text, re.ASCII)
    if not found:
        raise RankwiseError(f"{option} takes a percentage such as 5%, not {text!r}.")
    value = float(found[1])
    if not found[2] and 0 < value < 1:
        raise RankwiseError(f"{option} {text} could mean {value:g}% or {value * 100:g}%. Write it with the % sign.")
    return value / 100


@contextmanager
def reading(
    step_marker: str | None, workers: int | None, no_cache: bool, scheduler: str | None
) -> Iterator["ReadingOptions"]:
    """The options for reading traces, with a progress bar on a terminal."""
    options: ReadingOptions = {
        "step_marker": step_marker,
        "workers": workers,
        "cache": not no_cache,
        "scheduler": scheduler,
    }
    if not sys.stderr.isatty():
        yield options
        return
    bar = typer.progressbar(length=1, label="Reading traces", show_pos=True, file=sys.stderr)

    def show(done: int, total: int) -> None:
        bar.length, bar.finished = total, False  # a job's files may be read more than once
        bar.update(done - bar.pos)

    options["progress"] = show
    try:
        yield options
    finally:
        typer.echo(_ERASE_THE_BAR, nl=False, err=True)
