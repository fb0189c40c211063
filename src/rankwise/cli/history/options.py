"""Options that the history verbs share."""

from typing import Annotated, Any

import typer

from rankwise.cli.options import parse_share
from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require

_STORE = "A folder or an fsspec URL. Default: RANKWISE_STORE, or .rankwise/history."
_THRESHOLD = "The least change that matters, as in 5% or '*_latency=10%'. Repeatable. Default: 1%."
_BETTER = "Which way is better, as in tokens=higher, where a metric's name does not tell. Repeatable."

Store = Annotated[str | None, typer.Option(metavar="URL", help=_STORE)]
Branch = Annotated[str | None, typer.Option(metavar="NAME", help="The branch to judge. Default: main or master.")]
Thresholds = Annotated[list[str] | None, typer.Option("--threshold", metavar="[METRIC=]PERCENT", help=_THRESHOLD)]
Better = Annotated[list[str] | None, typer.Option(metavar="METRIC=WAY", help=_BETTER)]
WithPrivate = Annotated[bool, typer.Option("--private", help="Include private results.")]


def needs_extra(*more: str) -> None:
    for module in ("duckdb", "pyarrow", "fsspec", *more):
        require(module, "history", "Benchmark history")


def pairs(given: list[str] | None, option: str, example: str) -> dict[str, str]:
    if wrong := [each for each in given or () if not each.partition("=")[0].strip() or "=" not in each]:
        raise RankwiseError(f"{option} takes a name and a value, as in {example}, not {wrong[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in (each.partition("=") for each in given or ())}


def policy(thresholds: list[str] | None, better: list[str] | None) -> dict[str, Any]:
    given = [each.rpartition("=")[::2] for each in thresholds or ()]
    given.sort(key=lambda each: bool(each[0]))  # one for all metrics gives way to any for some
    return {
        "thresholds": {name or "*": parse_share(share, "--threshold") for name, share in given},
        "better": {name: word.lower() for name, word in pairs(better, "--better", "tokens=higher").items()},
    }
