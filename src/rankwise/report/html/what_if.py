"""The page of `what-if --html`."""

from dataclasses import asdict

from rankwise.analysis.plan.results import PredictionData
from rankwise.report.html.page import page, warnings_data
from rankwise.report.what_if import all_assumptions, figures, headline, label_of


def prediction_page(result: PredictionData, traces: str) -> bytes:
    """`traces` names the input."""
    rows = [asdict(row) | {"label": label_of(row, result)} for row in result.sweep]
    data = {
        "inputs": [("Traces", traces)],
        "step_us": result.step_us,
        "figures": [*figures(result), ("Confidence", " ".join([f"{result.confidence}.", *result.caveats]))],
        "plans": rows or [asdict(result) | {"label": result.question}],
        "assumptions": all_assumptions(result),
        **warnings_data("", result.warnings),
    }
    return page(headline(result), data, ("charts.js", "what_if.js"))
