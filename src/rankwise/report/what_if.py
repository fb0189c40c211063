"""A prediction for the terminal."""

from collections.abc import Iterator

from rankwise.analysis.results import Prediction
from rankwise.core.text import duration, listing, percent, short_name
from rankwise.report.output import Block, Text, warning_blocks


def render(result: Prediction) -> Iterator[Block]:
    direction = "less" if result.gain_us >= 0 else "more"
    change = f"{duration(abs(result.gain_us))} ({percent(abs(result.gain_share))}) {direction}"
    times = f"{duration(result.predicted_step_us)} instead of {duration(result.step_us)}"
    yield Text(f"With {result.question}, a step would take {times}: {change}.", bold=True)
    if result.matched:
        yield Text(listing([short_name(name) for name in result.matched], 4), "Matched:    ")
    yield Text(" ".join([f"{result.confidence}.", *result.caveats]), "Confidence: ")
    yield from warning_blocks(result.warnings, None)
