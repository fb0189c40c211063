"""The page of `diff --html`."""

from dataclasses import asdict, replace

from rankwise.analysis.results import DiffData
from rankwise.report.html.page import page

_MOST_ROWS = 1000
_LONGEST_NAME = 300


def diff_page(result: DiffData) -> bytes:
    tables = {
        name: [replace(delta, name=delta.name[:_LONGEST_NAME]) for delta in getattr(result, name)[:_MOST_ROWS]]
        for name in ("kinds", "kernels", "operators", "collectives", "ranks")
    }
    data = {"before": asdict(result.before), "after": asdict(result.after), "warnings": result.warnings[:_MOST_ROWS]}
    figures = {name: getattr(result, name) for name in ("change_us", "change_share", "noise_us", "significant")}
    return page(result.verdict, data | figures | tables, ("diff.js",))
