"""A comparison as a short comment for a pull request. Users' text is set as code, so it cannot link or mention."""

import re
from collections.abc import Iterator, Sequence

from rankwise.core.text import count, duration, listing, percent, printable, short_name
from rankwise.history.render.naming import amount, distinguishing_labels, short, signed, title
from rankwise.history.results import Comparison, ModelFailure, SeriesDifference, TimeChange

_MOST_ROWS = 10
_LONGEST_TEXT = 120


def _code(text: str) -> str:
    """A code span, with more backticks around it than any run of them within."""
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - len("...")] + "..."
    text = printable(text)
    if not text.strip():
        return ""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}" if longest_run else f"{fence}{text}{fence}"


def _plain(text: str) -> str:
    """As it is, unless Markdown could make something of it."""
    harmless_characters = re.fullmatch(r"[\w ,.%+/-]*", text)
    link_or_emphasis = re.search(r"www\.|\b_", text)
    return printable(text) if harmless_characters and not link_or_emphasis else _code(text)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>@#&])", r"\\\1", printable(text))


def _table_row(cells: Sequence[str]) -> str:
    """A bar would end its cell even within code, so each gets exactly one backslash."""
    return "| " + " | ".join(re.sub(r"\\*\|", r"\\|", cell) for cell in cells) + " |"


def render(result: Comparison, verbose: bool) -> str:
    most = None if verbose else _MOST_ROWS
    all_differences = (*result.regressions, *result.improvements, *result.other_changes)
    labels = distinguishing_labels(difference.series for difference in all_differences)
    lines = [f"**{result.verdict}**", "", *_summary(result)]
    for heading, differences in (
        ("Worse", result.regressions),
        ("Better", result.improvements),
        ("Other changes", result.other_changes),
    ):
        lines += _table(heading, differences, labels, most)
    for heading, failures in (
        ("New failures", result.new_failures),
        ("Flaky", result.flaky_failures),
        ("Already failing on the base", result.existing_failures),
        ("No longer failing", result.fixed_failures),
    ):
        lines += _failures(heading, failures, most)
    for heading, names in (("Only on the base", result.only_base), ("Only on the head", result.only_head)):
        if names:
            lines += ["", f"{heading}: {listing([_code(name) for name in names], most or len(names))}."]
    for warning in result.warnings:
        lines += ["", f"> {_escaped(warning)}"]
    return "\n".join(lines)


def _summary(result: Comparison) -> Iterator[str]:
    yield (
        f"{_code(short(result.head))} against {_code(short(result.base))}, on the {count(result.models, 'model')} "
        "that both ran:"
    )
    yield ""
    if result.relative_speed:
        yield f"- Speed: {result.relative_speed:.3f}x the base's (geomean)"
    if both := result.geomean_speedup:
        yield f"- Geomean speedup: {both.base:.3f}x to {both.head:.3f}x ({count(both.models, 'model')})"
    if both := result.pass_rate:
        yield f"- Pass rate: {percent(both.base)} to {percent(both.head)}"


def _table(
    heading: str, differences: Sequence[SeriesDifference], labels: Sequence[str], most: int | None
) -> Iterator[str]:
    if not differences:
        return
    yield from ("", f"| {heading} | Metric | Base | Head | Change | Confidence |", "|---|---|--:|--:|--:|---|")
    shown = differences[:most]
    for difference in shown:
        series = difference.series
        yield _table_row(
            [
                _code(title(series, labels)),
                _code(series.metric),
                _plain(amount(difference.base, series.unit)),
                _plain(amount(difference.head, series.unit)),
                signed(difference.change_share),
                ", ".join(filter(None, (difference.confidence, _plain(difference.note)))),
            ]
        )
    if hidden := len(differences) - len(shown):
        yield from ("", f"And {hidden:,} more.")
    for difference in shown:
        if difference.parts:
            yield from ("", f"What changed in {_code(title(difference.series, labels))}, per step and rank:", "")
            yield from map(_time_change, difference.parts)


def _time_change(change: TimeChange) -> str:
    absent = "none" if change.kind in ("finding", "collective") else "not among the largest"
    base = absent if change.base_us is None else duration(change.base_us)
    head = absent if change.head_us is None else duration(change.head_us)
    return f"- {change.kind} {_code(short_name(change.name))}: {base} to {head}"


def _failures(heading: str, failures: Sequence[ModelFailure], most: int | None) -> Iterator[str]:
    if not failures:
        return
    yield from ("", f"{heading}:", "")
    shown = failures[:most]
    for failure in shown:
        yield "- " + ": ".join(filter(None, (_code(failure.model), _code(failure.text))))
    if hidden := len(failures) - len(shown):
        yield f"- and {hidden:,} more"
