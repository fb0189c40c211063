"""`rankwise logs`"""

from typing import Annotated

import typer

import rankwise
from rankwise.cli.options import Json, Verbose

_RULES = "A TOML file of rules that come before the built-in ones. Repeatable."


def logs(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Logs, folders or globs, or - for a pipe.")],
    rules: Annotated[list[str] | None, typer.Option(metavar="FILE", help=_RULES)] = None,
    one_job: Annotated[bool, typer.Option("--one-job", help="Take all the logs as one job's.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Find the line that explains a failed job or CI run.

    Example: rankwise logs slurm-1234.out
    """
    from rankwise.core.terminal import show
    from rankwise.failures.logs.report import render

    result = rankwise.logs(files, rules=rules or (), one_job=one_job)
    show(result, None if as_json else render(result, verbose))
