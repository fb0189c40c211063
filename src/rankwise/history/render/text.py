"""Results of the history commands for a terminal."""

from collections.abc import Sequence

from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, listing
from rankwise.history.render.naming import amount, short, signed, telling_labels, title
from rankwise.history.results import Added, Check, Event, EventKind

_MOST_ROWS = 10
_TITLES = {
    "regressions": "Open regressions",
    "suspects": "Suspects, which need more results",
    "stopped": "Stopped reporting",
    "machine_changes": "Changes of machine or driver",
    "improvements": "Improvements",
    "other_changes": "Other changes",
}
_HEADINGS = ("<id", "<model", "<metric", "change", "before", "after", "<commits", "<confidence", "<note")


def render_added(result: Added, verbose: bool) -> list[Block]:
    blocks: list[Block] = [Text(result.verdict, bold=True)]
    for each in result.files if verbose else result.files[:_MOST_ROWS]:
        failures = f" ({each.failures:,} failed)" * bool(each.failures)
        commits = f" at {listing([*map(short, each.commits)], 3)}" * bool(each.commits)
        blocks.append(Text(f"{each.file}: {count(each.results, 'result')}{failures} from {each.format}{commits}", "  "))
    if not verbose and len(result.files) > _MOST_ROWS:
        blocks.append(Text(f"{len(result.files) - _MOST_ROWS:,} more files are shown with --verbose.", "  "))
    return blocks + warning_blocks(result.warnings, None if verbose else 5)


def render_check(result: Check, verbose: bool) -> list[Block]:
    titles = _TITLES | ({"fixed": "Fixed", "accepted": "Accepted"} if verbose else {})
    labels = telling_labels(each.series for name in titles for each in getattr(result, name))
    blocks: list[Block] = [Text(result.verdict, bold=True)]
    for name, heading in titles.items():
        if events := getattr(result, name):
            shown = events if verbose else events[: _MOST_ROWS * (1 + (name == "regressions"))]
            blocks.append(TextTable(heading, _HEADINGS, [_row(each, labels) for each in shown]))
            if len(shown) < len(events):
                blocks.append(Text(f"{len(events) - len(shown):,} more are shown with --verbose.", "  "))
    if result.regressions:
        first = result.regressions[0]
        blocks += [
            Text(),
            Text(
                f"See all that moved: rankwise history compare {short(first.last_commit_before or '')} "
                f"{short(first.commit)}"
            ),
        ]
        blocks.append(Text(f'If it is meant: rankwise history accept {first.id} --reason "..."'))
    return blocks + warning_blocks(result.warnings, None)


def _row(event: Event, labels: Sequence[str]) -> list[str]:
    series = event.series
    sizes = ["fails" * (event.kind is EventKind.FAILURE), "", ""]
    if event.before is not None and event.after is not None:
        sizes = [signed(event.change_share), amount(event.before, series.unit), amount(event.after, series.unit)]
    commits = f"{short(event.last_commit_before)}.." if event.last_commit_before else "last at "
    now = f"now {amount(event.now, series.unit)}" if event.now not in (None, event.after) and event.now else ""
    note = "; ".join(filter(None, (event.note, now)))
    return [
        event.id,
        title(series, labels),
        series.metric,
        *sizes,
        commits + short(event.commit),
        event.confidence,
        note,
    ]
