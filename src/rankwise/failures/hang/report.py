"""A hang for the terminal."""

from collections.abc import Iterator

from rankwise.core.stacks import StackGroup, own_frames
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import capitalised, count, numbered
from rankwise.failures.hang.causes import describe
from rankwise.failures.hang.results import Hang

_MOST_CAUSES, _MOST_WAITS, _MOST_FRAMES = 4, 12, 3
_MOST_STACKS, _FRAMES_IN_A_STACK = 6, 6


def render(result: Hang, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    causes = result.causes if verbose else result.causes[:_MOST_CAUSES]
    for index, cause in enumerate(causes):
        if len(result.causes) > 1:
            yield from (Text(), Text(cause.summary, f"{index + 1}. "))
        own = own_frames(cause.stack) or cause.stack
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
    if result.stacks and (verbose or not rows):
        yield from _stacks(result.stacks, verbose)
    yield from warning_blocks(result.warnings, None if verbose else 3)


def _stacks(groups: tuple[StackGroup, ...], verbose: bool) -> Iterator[Block]:
    with_stacks = [group for group in groups if group.stack]
    for group in with_stacks if verbose else with_stacks[:_MOST_STACKS]:
        waiting = ", waiting" if group.state == "waiting" else ""
        yield from (Text(), Text(f"{capitalised(numbered('rank', group.ranks))}{waiting}", bold=True))
        brief = dict.fromkeys((group.stack[0], *own_frames(group.stack)))
        yield from (Text(frame, "   ") for frame in (group.stack if verbose else [*brief][:_FRAMES_IN_A_STACK]))
    if not verbose and len(with_stacks) > _MOST_STACKS:
        yield Text(f"{count(len(with_stacks) - _MOST_STACKS, 'more stack')} with --verbose.")
