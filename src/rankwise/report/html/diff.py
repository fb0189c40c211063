"""The page of `diff --html`."""

from dataclasses import asdict, replace

from rankwise.analysis.results import DiffData
from rankwise.core.text import short_name
from rankwise.report.diff import on_one_rank
from rankwise.report.html.page import page, warnings_data

_MOST_ROWS = 1000
_LONGEST_NAME = 300


def diff_page(result: DiffData, before: str, after: str) -> bytes:
    """`before` and `after` name the inputs."""
    tables = {
        name: [replace(delta, name=delta.name[:_LONGEST_NAME]) for delta in getattr(result, name)[:_MOST_ROWS]]
        for name in ("kinds", "kernels", "operators", "collectives", "ranks", "rank_work")
    }
    figures = {name: getattr(result, name) for name in ("change_us", "change_share", "noise_us", "significant")}
    data = {
        "before": asdict(result.before),
        "after": asdict(result.after),
        "inputs": [("Before", before), ("After", after)],
        "standing_out": [replace(delta, name=short_name(delta.name)) for delta in on_one_rank(result)[:1]],
        **warnings_data(result.verdict, result.warnings),
    }
    return page(result.verdict, data | figures | tables, ("diff.js",))
