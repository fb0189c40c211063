"""`rankwise hang`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Json, Verbose

_FILES = "Folders, files, globs or URLs of flight-recorder dumps, or of what record or watch wrote."
_WORLD_SIZE = "The job's ranks, where gloo's dumps do not tell."


def hang(
    files: Annotated[list[str], typer.Argument(metavar="DIR", help=_FILES)],
    as_json: Json = False,
    verbose: Verbose = False,
    world_size: Annotated[int | None, typer.Option(metavar="N", help=_WORLD_SIZE)] = None,
) -> None:
    """Name the ranks at the root of a hang, and the reason.

    Example: rankwise hang traces
    """
    from rankwise.core.terminal import show
    from rankwise.failures.hang.report import render

    result = rankwise.hang(files, world_size=world_size)
    show(result, None if as_json else render(result, verbose))
