"""The page of a whole run."""

from dataclasses import asdict
from datetime import datetime
from importlib.resources import files
from urllib.parse import quote

from rankwise.analysis.results import AnalysisData, LostTime
from rankwise.core.text import numbered
from rankwise.live.chart import ChartData
from rankwise.records.run_folder import PROFILES
from rankwise.report.analyze import lost_label
from rankwise.report.html.analyze import finding_data
from rankwise.report.html.page import page, warnings_data

_MOST_ROWS = 200


def run_page(result: AnalysisData, chart: ChartData, to_folder: str, has_page: set[str], label: str) -> bytes:
    """`to_folder` leads from the page to the run's folder. `has_page` names the profiles that have a page there."""
    run = result.run
    assert run

    def link(name: str | None) -> str | None:
        return quote(f"./{to_folder}/{PROFILES}/{name}.html", errors="replace") if name in has_page else None

    def time_s(text: str | None) -> float | None:
        return datetime.fromisoformat(text).timestamp() if text else None

    def lost_name(lost: LostTime) -> str:
        return f"Alert {numbers[lost.alert]}: {lost_label(lost)}" if lost.alert in numbers else lost_label(lost)

    numbers = {alert.id: number for number, alert in enumerate(run.alerts[-_MOST_ROWS:], 1)}
    data = {
        "world_size": result.world_size,
        "has_steps": True,
        "inputs": [("From", label)],
        "steps": result.steps,
        "step_us": result.step_us,
        "run": {"wall_s": run.wall_s, "state": run.state, "restarts": run.restarts, "started_s": time_s(run.started)},
        "phases_us": run.phases_us,
        "lost": [{"name": lost_name(item), "time_s": item.time_s, "share": item.share} for item in run.lost],
        "chart": asdict(chart),
        "findings": [finding_data(item, [None] * len(item.evidence)) for item in result.findings[:_MOST_ROWS]],
        "alerts": [
            {
                "kind": alert.kind,
                "summary": alert.summary,
                "status": alert.status,
                "start_s": time_s(alert.time),
                "end_s": time_s(alert.end_time),
                "link": link(alert.profile),
                "stacks": [
                    {"who": numbered("rank", group.ranks), "state": group.state, "stack": group.stack}
                    for group in alert.stacks
                ],
            }
            for alert in run.alerts[-_MOST_ROWS:]
        ],
        "profiles": [
            asdict(profile) | {"start_s": time_s(profile.time), "link": link(profile.name)}
            for profile in run.profiles[-_MOST_ROWS:]
        ],
        **warnings_data(result.verdict, result.warnings),
    }
    return page(result.verdict, data, ("charts.js", "findings.js", files(__package__) / "page.js"))
