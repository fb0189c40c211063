"""A prediction for the terminal."""

from collections.abc import Iterator

from rankwise.analysis.plan.results import KindPrediction, PlanPrediction, PredictionData
from rankwise.core.terminal import Block, Text, TextTable, warning_blocks
from rankwise.core.text import a_step, capitalised, duration, listing, percent, short_name

_MOST_MATCHED = 4


def render(result: PredictionData) -> Iterator[Block]:
    yield Text(headline(result), bold=True)
    for other in result.step_kinds:
        if other.name != result.step_kind:
            yield Text(capitalised(f"{_outcome(other.name, other)}."))
    if result.sweep:
        yield _table(result)
        yield Text()
    else:
        yield from (Text(text, f"{name}:".ljust(12)) for name, text in figures(result))
    if result.matched:
        yield Text(listing([short_name(name) for name in result.matched], _MOST_MATCHED), "Matched:    ")
    for index, assumption in enumerate(all_assumptions(result)):
        yield Text(assumption, " " * 12 if index else "Assumes:    ")
    yield Text(" ".join([f"{result.confidence}.", *result.caveats]), "Confidence: ")
    yield from warning_blocks(result.warnings, None)


def headline(result: PredictionData) -> str:
    outcome = f"With {result.question}, {_outcome(result.step_kind, result)}."
    return f"{outcome} Of {len(result.sweep)} plans, that has the most throughput." if result.sweep else outcome


def all_assumptions(result: PredictionData) -> list[str]:
    return list(dict.fromkeys(text for row in (result, *result.sweep) for text in row.assumptions))


def figures(result: PredictionData) -> Iterator[tuple[str, str]]:
    low, high = map(duration, result.predicted_range_us)
    yield "Range", f"{low} to {high}."
    if result.scaling_efficiency is not None or result.microbatches_per_s is not None:
        parts = [f"{result.throughput_ratio:.2f} times the recorded"]
        if result.microbatches_per_s is not None:
            parts.append(f"{_figure(result.microbatches_per_s)} micro-batches a second")
        if result.scaling_efficiency is not None:
            parts.append(f"a scaling efficiency of {percent(result.scaling_efficiency)}")
        yield "Throughput", f"{', '.join(parts)}."
    if result.activations_held and result.recorded_activations_held:
        now, then = (_by_stage(held) for held in (result.activations_held, result.recorded_activations_held))
        yield "Holds", f"the activations of {now} micro-batches at once, by stage. As recorded: {then}."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _by_stage(held: tuple[float, ...]) -> str:
    return listing([f"{number:g}" for number in held], most=8)


def _table(result: PredictionData) -> TextTable:
    headings = (
        "<Plan",
        "Step",
        "Range",
        "Change",
        "Throughput",
        "Micro-batches/s",
        "Efficiency",
        "Most held",
        "<Confidence",
    )
    return TextTable("Plans", headings, [_row(row, result) for row in result.sweep])


def label_of(row: PlanPrediction, result: PredictionData) -> str:
    """The options in which it differs from another plan."""
    return " ".join(option for option in row.options if any(option not in other.options for other in result.sweep))


def _row(row: PlanPrediction, result: PredictionData) -> list[str]:
    low, high = map(duration, row.predicted_range_us)
    return [
        label_of(row, result),
        duration(row.predicted_step_us),
        f"{low} to {high}",
        f"{-row.gain_share:+z.1%}",
        f"{row.throughput_ratio:.2f}x",
        "" if row.microbatches_per_s is None else _figure(row.microbatches_per_s),
        "" if row.scaling_efficiency is None else percent(row.scaling_efficiency),
        f"{max(row.activations_held):g}" if row.activations_held else "",
        "" if all(other.confidence is result.confidence for other in result.sweep) else row.confidence,
    ]


def _outcome(kind: str | None, figures: PredictionData | KindPrediction) -> str:
    direction = "less" if figures.gain_us >= 0 else "more"
    change = f"{duration(abs(figures.gain_us))} ({percent(abs(figures.gain_share))}) {direction}"
    times = f"{duration(figures.predicted_step_us)} instead of {duration(figures.step_us)}"
    return f"{a_step(kind)} would take {times}: {change}"
