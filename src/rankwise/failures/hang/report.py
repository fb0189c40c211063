"""A hang for the terminal."""

import re
from collections.abc import Iterator

from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, numbered
from rankwise.failures.hang.explain import describe
from rankwise.failures.hang.results import Hang

_MOST_CAUSES, _MOST_WAITS, _MOST_FRAMES = 4, 12, 3
_FRAMEWORK = re.compile(r"[/\\](?:torch|rankwise[/\\]capture|multiprocessing)[/\\]")


def render(result: Hang, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    causes = result.causes if verbose else result.causes[:_MOST_CAUSES]
    for index, cause in enumerate(causes):
        if len(result.causes) > 1:
            yield from (Text(), Text(cause.summary, f"{index + 1}. "))
        own = [frame for frame in cause.stack if not _FRAMEWORK.search(frame)] or cause.stack
        for at, frame in enumerate(cause.stack if verbose else own[:_MOST_FRAMES]):
            yield Text(frame, " " * 15 if at else "   Was at:     ")
        if index + 1 == len(causes) or causes[index + 1].advice != cause.advice:
            yield Text(cause.advice, "   Do:         ")
        yield Text(f"{cause.confidence}.", "   Confidence: ")
    if len(causes) < len(result.causes):
        yield Text(f"{count(len(result.causes) - len(causes), 'more cause')} with --verbose.")
    culprits = set(result.culprits)
    waits = sorted(result.waiting, key=lambda each: culprits.isdisjoint(each.waiting_for))
    rows = [
        (
            numbered("rank", each.ranks),
            describe(each.collective),
            numbered("rank", each.waiting_for) if each.waiting_for else "-",
        )
        for each in (waits if verbose else waits[:_MOST_WAITS])
    ]
    if rows:
        cut = f" ({len(rows)} of {len(waits):,}; --verbose has all)" if len(rows) < len(waits) else ""
        yield TextTable(f"Who waits for whom{cut}", ("<Stuck", "<In", "<Waiting for"), rows)
    yield from warning_blocks(result.warnings, None if verbose else 3)
