"""Series, commits and values as a person would write them."""

import json
import re
from collections.abc import Iterable

from rankwise.core.text import percent
from rankwise.history.importers.metrics import SECONDS
from rankwise.history.importers.record import LABELS
from rankwise.history.results import Series


def short(commit: str) -> str:
    return commit[:8] if re.fullmatch("[0-9a-f]{20,}", commit) else commit


def telling_labels(series: Iterable[Series]) -> tuple[str, ...]:
    """The labels that a name needs: those on which series of one model differ."""
    seen: dict[tuple[str, str], set[str]] = {}
    for each in series:
        for name in LABELS:
            seen.setdefault((each.model, name), set()).add(getattr(each, name))
    differing = {name for (_, name), values in seen.items() if len(values) > 1}
    return tuple(name for name in LABELS if name in differing)


def title(series: Series, labels: Iterable[str], params: bool = True) -> str:
    words = [*(getattr(series, name) for name in labels), series.params * params]
    return f"{series.model} ({', '.join(filter(None, words))})" if any(words) else series.model


def amount(value: float, unit: str) -> str:
    if unit in SECONDS and value:
        seconds = value * SECONDS[unit]
        unit = next((name for name in ("s", "ms", "us") if abs(seconds) >= 0.99995 * SECONDS[name]), "ns")
        value = seconds / SECONDS[unit]
    figure = f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{figure}x" if unit == "x" else f"{figure} {unit}".strip()


def signed(share: float | None) -> str:
    return "from 0" if share is None else f"{'+' if share >= 0 else '-'}{percent(abs(share))}"


def share_of(before: float, after: float) -> float | None:
    share = (after - before) / abs(before) if before else None
    return round(share, 6) if share is not None and abs(share) < 1e100 else None


def machine_difference(before: str, after: str) -> str:
    """Empty if what both descriptions tell is the same."""
    old, new = json.loads(before), json.loads(after)
    return "; ".join(f"{key} {old[key]} -> {new[key]}" for key in old if new.get(key, old[key]) != old[key])
