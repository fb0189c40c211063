"""Two runs' differences for the terminal."""

from collections.abc import Iterator

from rankwise.analysis.results import Delta, DiffData, RankDelta, Run
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import a_step, count, duration, short_name
from rankwise.report.analyze import step_summary

# How much is shown without --verbose, so that the answer stays short.
_LEAST_CHANGE = 0.003  # as a share of the earlier run's step
_MOST_CHANGED = 3
_MOST_NEW_OR_GONE = 2
_MOST_WARNINGS = 2

_TIMES_THE_OTHERS = 2
_MOST_WHEN_VERBOSE = 40  # changed rows, and as many again that are new or gone


def render(result: DiffData, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    yield Text(
        f"From {_run_summary(result.before)} against {_run_summary(result.after)}. "
        f"The tables give time in {a_step(result.step_kind)} on the average rank."
    )
    sections = (
        ("Kind of work", result.kinds),
        ("Kernel", result.kernels),
        ("Operator", result.operators),
        ("Collective's transfer", result.collectives),
        ("Rank's own work", result.ranks if len(result.ranks) > 1 else ()),
    )
    for name, deltas in sections:
        if shown := _worth_showing(deltas, result.before.step_us, verbose):
            headings = (f"<{name}", "Before", "After", "Change", "<Calls")
            yield TextTable(_title(name, deltas), headings, [_row(delta) for delta in shown])
    if standing_out := on_one_rank(result)[: _MOST_WHEN_VERBOSE if verbose else _MOST_CHANGED]:
        rows = [
            (short_name(delta.name, 80), str(delta.rank), _signed(delta.change_us), _signed(delta.others_change_us))
            for delta in standing_out
        ]
        yield TextTable("Changes on one rank", ("<Work", "Rank", "Change", "On the others"), rows)
    yield from warning_blocks(result.warnings, None if verbose else _MOST_WARNINGS)


def on_one_rank(result: DiffData) -> list[RankDelta]:
    """The changes that matter to the step, and are far larger on one rank than on the others."""
    least_us = max(_LEAST_CHANGE * result.before.step_us, result.noise_us or 0)
    return [
        delta
        for delta in result.rank_work
        if abs(delta.change_us) > max(least_us, _TIMES_THE_OTHERS * abs(delta.others_change_us))
    ]


def _signed(change_us: float) -> str:
    return ("+" if change_us > 0 else "") + duration(change_us)


def _run_summary(run: Run) -> str:
    steps = step_summary(run.steps, run.step_us if run.steps else None, run.step_kinds)
    return f"{steps} on {count(run.ranks, 'rank')}"


def _worth_showing(deltas: tuple[Delta, ...], step_us: float, verbose: bool) -> list[Delta]:
    """The largest changes, and then what only one run has, however small."""
    if verbose:
        least_us, most_changed, most_new_or_gone = 0.0, _MOST_WHEN_VERBOSE, _MOST_WHEN_VERBOSE
    else:
        least_us, most_changed, most_new_or_gone = _LEAST_CHANGE * step_us, _MOST_CHANGED, _MOST_NEW_OR_GONE
    changed = [delta for delta in deltas if abs(delta.change_us) > least_us][:most_changed]
    new_or_gone = [delta for delta in deltas if delta.status != "both" and delta not in changed]
    return changed + new_or_gone[:most_new_or_gone]


def _title(name: str, deltas: tuple[Delta, ...]) -> str:
    title = f"By {name.lower()}"
    for status in ("new", "gone"):
        if number := sum(delta.status == status for delta in deltas):
            title += f", {number:,} {status}"
    return title


def _row(delta: Delta) -> tuple[str, ...]:
    before = "new" if delta.status == "new" else duration(delta.before_us)
    after = "gone" if delta.status == "gone" else duration(delta.after_us)
    return short_name(delta.name, 80), before, after, _signed(delta.change_us), _calls(delta)


def _calls(delta: Delta) -> str:
    before, after = _call_count(delta.before_count), _call_count(delta.after_count)
    if before != after:
        return f"{before} -> {after}"
    return "" if before == "0" else before


def _call_count(number: float) -> str:
    """It is an average, so a small one keeps a decimal."""
    return f"{number:,.0f}" if number >= 10 else f"{number:,.1f}".removesuffix(".0")
