"""A failed run's first cause for the terminal."""

from collections.abc import Iterator

from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import listing, numbered, short_name
from rankwise.failures.logs.results import LogFailure
from rankwise.failures.logs.rules import Retry, RuleRole

_RETRY = {
    Retry.LIKELY: "likely to help.",
    Retry.ELSEWHERE: "likely to help, on another node.",
    Retry.UNLIKELY: "unlikely to help.",
    Retry.UNKNOWN: "the logs cannot tell whether it would help.",
}


def render(result: LogFailure, verbose: bool) -> Iterator[Block]:
    if result.jobs:
        yield from _several(result, verbose)
    else:
        yield from _answer(result)
        yield from _evidence(result, verbose)
    yield from warning_blocks(result.warnings, None if verbose else 3)


def _several(result: LogFailure, verbose: bool) -> Iterator[Block]:
    yield Text(f"{result.verdict} {result.advice}", bold=True)
    for job in result.jobs:
        yield from (Text(), Text(f"{listing(job.files, 3)}:"))
        if job.cause or verbose:
            yield from _answer(job)
        else:
            yield Text(job.verdict)
        if verbose:
            yield from _evidence(job, verbose)


def _answer(result: LogFailure) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    if cause := result.cause:
        also = [rank for rank in result.ranks if rank != cause.rank]
        same = f"; also on {numbered('rank', also)}" if also else ""
        yield Text(f"{cause.file}:{cause.line_number} (rule {cause.rule}{same})", "   Where:      ")
        yield Text(_RETRY[result.retry], "   Retry:      ")
    if result.advice:
        yield Text(result.advice, "   Do:         ")
    if cause:
        yield Text(f"{result.confidence}.", "   Confidence: ")


def _evidence(result: LogFailure, verbose: bool) -> Iterator[Block]:
    if result.context:
        yield Text()
        yield Text("Before it" if result.cause else "The last lines")
        yield from (Text(short_name(line, 1000 if verbose else 117), "  ") for line in result.context)
    rows = [
        (
            each.first.role,
            numbered("rank", each.ranks) if each.ranks else "-",
            f"{each.first.line_number:,}",
            each.first.line,
        )
        for each in result.others
        if verbose or each.first.role is not RuleRole.SUMMARY
    ]
    if rows:
        yield TextTable("Other errors", ("<Role", "<On", "Line", "<First of its kind"), rows)
