"""Results of the history commands for a terminal."""

from collections.abc import Sequence

from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import count, listing
from rankwise.history.render.naming import amount, distinguishing_labels, short, signed, title
from rankwise.history.results import Added, AddedFile, Check, Event, EventKind

# How much is shown without --verbose, so that the answer stays short.
_MOST_ROWS = 10
_MOST_REGRESSIONS = 20
_MOST_WARNINGS = 5

_MOST_COMMITS = 3  # named for one file
_TITLES = {
    "regressions": "Open regressions",
    "suspects": "Suspects, which need more results",
    "stopped": "Stopped reporting",
    "machine_changes": "Changes of machine or driver",
    "improvements": "Improvements",
    "other_changes": "Other changes",
}
_VERBOSE_TITLES = {"fixed": "Fixed", "accepted": "Accepted"}
_HEADINGS = ("<id", "<model", "<metric", "change", "before", "after", "<commits", "<confidence", "<note")


def render_added(result: Added, verbose: bool) -> list[Block]:
    blocks: list[Block] = [Text(result.verdict, bold=True)]
    shown = result.files if verbose else result.files[:_MOST_ROWS]
    blocks += [Text(_file_summary(file), "  ") for file in shown]
    if hidden := len(result.files) - len(shown):
        blocks.append(Text(f"{hidden:,} more files are shown with --verbose.", "  "))
    return blocks + warning_blocks(result.warnings, None if verbose else _MOST_WARNINGS)


def _file_summary(file: AddedFile) -> str:
    text = f"{file.file}: {count(file.results, 'result')}"
    if file.failures:
        text += f" ({file.failures:,} failed)"
    text += f" from {file.format}"
    if file.commits:
        text += f" at {listing([short(commit) for commit in file.commits], _MOST_COMMITS)}"
    return text


def render_check(result: Check, verbose: bool) -> list[Block]:
    titles = _TITLES | _VERBOSE_TITLES if verbose else _TITLES
    labels = distinguishing_labels(event.series for name in titles for event in getattr(result, name))
    blocks: list[Block] = [Text(result.verdict, bold=True)]
    for name, heading in titles.items():
        if events := getattr(result, name):
            most = _MOST_REGRESSIONS if name == "regressions" else _MOST_ROWS
            shown = events if verbose else events[:most]
            blocks.append(TextTable(heading, _HEADINGS, [_row(event, labels) for event in shown]))
            if hidden := len(events) - len(shown):
                blocks.append(Text(f"{hidden:,} more are shown with --verbose.", "  "))
    if result.regressions:
        blocks += _next_steps(result.regressions[0])
    return blocks + warning_blocks(result.warnings, None)


def _next_steps(regression: Event) -> list[Block]:
    base, head = short(regression.last_commit_before or ""), short(regression.commit)
    return [
        Text(),
        Text(f"See all that moved: rankwise history compare {base} {head}"),
        Text(f'If it is meant: rankwise history accept {regression.id} --reason "..."'),
    ]


def _row(event: Event, labels: Sequence[str]) -> list[str]:
    series = event.series
    if event.before is not None and event.after is not None:
        sizes = [signed(event.change_share), amount(event.before, series.unit), amount(event.after, series.unit)]
    else:
        sizes = ["fails" if event.kind is EventKind.FAILURE else "", "", ""]
    if event.last_commit_before:
        commits = f"{short(event.last_commit_before)}..{short(event.commit)}"
    else:
        commits = f"last at {short(event.commit)}"
    notes = [event.note] if event.note else []
    if event.now and event.now != event.after:
        notes.append(f"now {amount(event.now, series.unit)}")
    return [event.id, title(series, labels), series.metric, *sizes, commits, event.confidence, "; ".join(notes)]
