"""A comparison as a short comment for a pull request. Users' text is set as code, so it cannot link or mention."""

import re
from collections.abc import Iterator, Sequence

from rankwise.core.text import count, duration, listing, percent, printable, short_name
from rankwise.history.render.naming import amount, short, signed, telling_labels, title
from rankwise.history.results import Comparison, ModelFailure, SeriesDifference

_MOST_ROWS, _LONGEST = 10, 120


def _code(text: str) -> str:
    text = printable(text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "...")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{f' {text} ' if '`' in text else text}{fence}" if text.strip() else ""


def _plain(text: str) -> str:
    return printable(text) if re.fullmatch(r"[\w ,.%+/-]*", text) and not re.search(r"www\.|\b_", text) else _code(text)


def render(result: Comparison, verbose: bool) -> str:
    most = None if verbose else _MOST_ROWS
    labels = telling_labels(each.series for each in (*result.regressions, *result.improvements, *result.other_changes))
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
        lines += ["", f"{heading}: {listing([*map(_code, names)], most or len(names))}."] * bool(names)
    for warning in result.warnings:
        lines += ["", "> " + re.sub(r"([\\`*_\[\]<>@#&])", r"\\\1", printable(warning))]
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
    for each in differences[:most]:
        values = (_plain(amount(value, each.series.unit)) for value in (each.base, each.head))
        confidence = ", ".join(filter(None, (each.confidence, _plain(each.note))))
        cells = [
            _code(title(each.series, labels)),
            _code(each.series.metric),
            *values,
            signed(each.change_share),
            confidence,
        ]
        yield "| " + " | ".join(re.sub(r"\\*\|", r"\\|", cell) for cell in cells) + " |"
    if most and len(differences) > most:
        yield from ("", f"And {len(differences) - most:,} more.")
    for each in (each for each in differences[:most] if each.parts):
        yield from ("", f"What changed in {_code(title(each.series, labels))}, per step and rank:", "")
        for part in each.parts:
            absent = "none" if part.kind in ("finding", "collective") else "not among the largest"
            sides = [absent if us is None else duration(us) for us in (part.base_us, part.head_us)]
            yield f"- {part.kind} {_code(short_name(part.name))}: {sides[0]} to {sides[1]}"


def _failures(heading: str, failures: Sequence[ModelFailure], most: int | None) -> Iterator[str]:
    if failures:
        yield from ("", f"{heading}:", "")
        yield from (f"- {': '.join(filter(None, map(_code, (each.model, each.text))))}" for each in failures[:most])
        yield from [f"- and {len(failures) - (most or 0):,} more"] * bool(most and len(failures) > most)
