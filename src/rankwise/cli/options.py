"""Options that several verbs share."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from rankwise.core.errors import RankwiseError

Traces = Annotated[list[str], typer.Argument(metavar="TRACES...", help="Folders, files or globs of profiler traces.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print the full tables too.")]
Job = Annotated[int | None, typer.Option(metavar="N", help="Which job to take, where the traces hold several.")]
StepMarker = Annotated[
    str | None, typer.Option(metavar="NAME", help="The annotation that spans each step, if not ProfilerStep.")
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Files to read at once. Default: one per core.")]

_RANKS = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?", re.ASCII)


def parse_ranks(text: str, option: str) -> list[int]:
    ranks: set[int] = set()
    for item in re.split(r"[,\s]+", text.strip(" ,[]")):
        found = _RANKS.fullmatch(item)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise RankwiseError(f"{option} takes ranks such as 3 or 0-3,8, not {text!r}.")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(ranks)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Reading traces", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # No refresh thread: the workers are forked while this runs.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
