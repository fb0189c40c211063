"""A prediction for the terminal."""

from collections.abc import Iterator

from rankwise.analysis.results import KindPrediction, Prediction
from rankwise.core.terminal import Block, Text, warning_blocks
from rankwise.core.text import a_step, capitalised, duration, listing, percent, short_name

_MOST_MATCHED = 4


def render(result: Prediction) -> Iterator[Block]:
    yield Text(f"With {result.question}, {_outcome(result.step_kind, result)}.", bold=True)
    for other in result.step_kinds:
        if other.name != result.step_kind:
            yield Text(capitalised(f"{_outcome(other.name, other)}."))
    if result.matched:
        yield Text(listing([short_name(name) for name in result.matched], _MOST_MATCHED), "Matched:    ")
    yield Text(" ".join([f"{result.confidence}.", *result.caveats]), "Confidence: ")
    yield from warning_blocks(result.warnings, None)


def _outcome(kind: str | None, figures: Prediction | KindPrediction) -> str:
    direction = "less" if figures.gain_us >= 0 else "more"
    change = f"{duration(abs(figures.gain_us))} ({percent(abs(figures.gain_share))}) {direction}"
    times = f"{duration(figures.predicted_step_us)} instead of {duration(figures.step_us)}"
    return f"{a_step(kind)} would take {times}: {change}"
