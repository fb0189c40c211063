"""The page of a job's memory."""

from importlib.resources import files

from rankwise.allocations.detectors import CATEGORY_NAMES
from rankwise.allocations.files import MOST_CHARTS
from rankwise.allocations.job import fullest, when
from rankwise.allocations.peak import Chart
from rankwise.allocations.results import MemoryData
from rankwise.core.text import numbered
from rankwise.report.html.page import page, warnings_data

_MOST_FINDINGS = 100


def memory_page(result: MemoryData, charts: dict[int, Chart], inputs: list[tuple[str, str]]) -> bytes:
    """It has every rank's peak, and the details of a few: those of the findings, and then the fullest."""
    rows = {row.rank: row for row in result.ranks}
    by_peak = sorted(rows, key=lambda rank: -rows[rank].peak_bytes)
    of_findings = [max(finding.ranks, key=lambda rank: rows[rank].peak_bytes) for finding in result.findings]
    wanted = dict.fromkeys([*of_findings, fullest(result.ranks).rank, *by_peak])
    details = [
        {
            "rank": rank,
            "when": when(rows[rank]),
            "by_module": rows[rank].by_module,
            "by_line": rows[rank].by_line,
            **charts[rank]._asdict(),
        }
        for rank in [rank for rank in wanted if rank in charts][:MOST_CHARTS]
    ]
    data = {
        "inputs": inputs,
        "categories": CATEGORY_NAMES,
        "peak_bytes": result.peak_bytes,
        "ranks": [
            {
                key: getattr(row, key)
                for key in ("rank", "device", "peak_bytes", "reserved_bytes", "capacity_bytes", "steps", "by_category")
            }
            for row in result.ranks
        ],
        "details": details,
        "findings": [
            {**vars(finding), "who": numbered("rank", finding.ranks)} for finding in result.findings[:_MOST_FINDINGS]
        ],
        "fixes": result.fixes,
        "largest_micro_batch": result.largest_micro_batch,
        "comparison": result.comparison,
        **warnings_data(result.verdict, result.warnings),
    }
    return page(result.verdict, data, ("charts.js", files(__package__) / "page.js"))
