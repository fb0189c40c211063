"""Two runs' differences for the terminal."""

from collections.abc import Iterator

from rankwise.analysis.results import Delta, DiffData
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import a_step, count, duration, short_name
from rankwise.report.analyze import step_summary


def render(result: DiffData, verbose: bool) -> Iterator[Block]:
    yield Text(result.verdict, bold=True)
    runs = (
        f"{step_summary(run.steps, run.step_us if run.steps else None, run.step_kinds)} on {count(run.ranks, 'rank')}"
        for run in (result.before, result.after)
    )
    yield Text(
        f"From {' against '.join(runs)}. The tables give time in {a_step(result.step_kind)} on the average rank."
    )
    least_us = 0 if verbose else 0.003 * result.before.step_us
    sections = (
        ("Kind of work", result.kinds),
        ("Kernel", result.kernels),
        ("Operator", result.operators),
        ("Collective's transfer", result.collectives),
        ("Rank's own work", result.ranks if len(result.ranks) > 1 else ()),
    )
    for name, deltas in sections:
        changed = [delta for delta in deltas if abs(delta.change_us) > least_us]
        shown = changed[: 40 if verbose else 3]
        shown += [delta for delta in deltas if delta.status != "both" and delta not in shown][: 40 if verbose else 2]
        if shown:
            title = f"By {name.lower()}" + "".join(
                f", {number:,} {status}"
                for status in ("new", "gone")
                if (number := sum(each.status == status for each in deltas))
            )
            yield TextTable(
                title, (f"<{name}", "Before", "After", "Change", "<Calls"), [_row(delta) for delta in shown]
            )
    yield from warning_blocks(result.warnings, None if verbose else 2)


def _row(delta: Delta) -> tuple[str, ...]:
    before = "new" if delta.status == "new" else duration(delta.before_us)
    after = "gone" if delta.status == "gone" else duration(delta.after_us)
    calls = [
        f"{number:,.{0 if number >= 10 else 1}f}".removesuffix(".0")
        for number in (delta.before_count, delta.after_count)
    ]
    change = "+" * (delta.change_us > 0) + duration(delta.change_us)
    return (
        short_name(delta.name, 80),
        before,
        after,
        change,
        "" if calls == ["0", "0"] else " -> ".join(dict.fromkeys(calls)),
    )
