"""Series, commits and values as a person would write them."""

import json
import re
from collections.abc import Iterable

from rankwise.core.text import percent
from rankwise.history.importers.metrics import SECONDS
from rankwise.history.importers.record import LABELS
from rankwise.history.results import Series

_ROUNDS_TO_ONE = 0.99995  # at the four digits that are shown
_LARGEST_IN_FULL = 1e15  # a larger amount is written with an exponent
_LARGEST_SHARE = 1e100  # a larger change counts as one from 0


def short(commit: str) -> str:
    """The start of a commit's hash. Any other name stays whole."""
    return commit[:8] if re.fullmatch("[0-9a-f]{20,}", commit) else commit


def distinguishing_labels(all_series: Iterable[Series]) -> tuple[str, ...]:
    """The labels that a name needs: those on which series of one model differ."""
    seen: dict[tuple[str, str], set[str]] = {}
    for series in all_series:
        for name in LABELS:
            seen.setdefault((series.model, name), set()).add(getattr(series, name))
    differing = {name for (_, name), values in seen.items() if len(values) > 1}
    return tuple(name for name in LABELS if name in differing)


def title(series: Series, labels: Iterable[str], params: bool = True) -> str:
    words = [getattr(series, name) for name in labels]
    if params:
        words.append(series.params)
    return f"{series.model} ({', '.join(filter(None, words))})" if any(words) else series.model


def amount(value: float, unit: str) -> str:
    """A time is given in the largest unit of which it is at least one."""
    if unit in SECONDS and value:
        seconds = value * SECONDS[unit]
        unit = next((name for name in ("s", "ms", "us") if abs(seconds) >= _ROUNDS_TO_ONE * SECONDS[name]), "ns")
        value = seconds / SECONDS[unit]
    figure = f"{value:,.0f}" if 1000 <= abs(value) < _LARGEST_IN_FULL else f"{value:.4g}"
    return f"{figure}x" if unit == "x" else f"{figure} {unit}".strip()


def signed(share: float | None) -> str:
    if share is None:
        return "from 0"
    sign = "+" if share >= 0 else "-"
    return sign + percent(abs(share))


def share_of(before: float, after: float) -> float | None:
    """The change as a share of `before`, or None from 0."""
    if not before:
        return None
    share = (after - before) / abs(before)
    return round(share, 6) if abs(share) < _LARGEST_SHARE else None


def machine_difference(before: str, after: str) -> str:
    """Empty if what both descriptions tell is the same."""
    old, new = json.loads(before), json.loads(after)
    return "; ".join(f"{key} {old[key]} -> {new[key]}" for key in old if key in new and new[key] != old[key])
