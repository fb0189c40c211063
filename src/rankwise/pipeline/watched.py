"""From the folder of a watched run to its analysis, and from one of its profiles to a diagnosis.

The watcher runs the second as `python -m rankwise.pipeline.watched FOLDER FIRST_STEP NAME`.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from rankwise.analysis.diagnose import diagnose
from rankwise.analysis.diff import compare
from rankwise.analysis.results import SCHEMA, AnalysisData, Collectives, CriticalPath, Rank
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.long_arrays import usable_cores
from rankwise.live.diagnoses import Diagnosis, diagnosis_path
from rankwise.live.follower import Follower
from rankwise.live.snapshot import Snapshot, read_alerts, read_snapshot, take_snapshot
from rankwise.pipeline.load import find_files, load
from rankwise.pipeline.results import Analysis, RunChart
from rankwise.pipeline.workers import ReadSettings
from rankwise.records.run_folder import SNAPSHOT, trace_path
from rankwise.records.step_log import STEPS
from rankwise.records.watch_folder import is_watched

_FRESH_S = 10.0  # a snapshot is used if no record is this much newer
_MOST_WORK_NAMES = 200
_MOST_WORKERS = 4  # the job needs the other cores
_MOST_PROFILES_AT_ONCE = 4


def analyze_watched(folder: Path, reading: ReadSettings) -> tuple[AnalysisData, RunChart]:
    """The watcher's snapshot has the whole run, of which the records keep only the latest part."""
    snapshot = read_snapshot(folder)
    if snapshot is None or not _is_current(snapshot, folder):
        snapshot = _from_records(folder, reading)
    return _as_analysis(snapshot), RunChart(snapshot.chart, str(folder), folder)


def _is_current(snapshot: Snapshot, folder: Path) -> bool:
    """By the times of the files, which one clock has given."""
    with suppress(OSError, ValueError):
        newest_s = max(entry.stat().st_mtime for entry in os.scandir(folder / STEPS))
        saved_s = (folder / SNAPSHOT).stat().st_mtime
        is_live = time.time() - saved_s < _FRESH_S and is_watched(folder)
        return is_live or (snapshot.is_final and newest_s - saved_s < _FRESH_S)
    return snapshot.is_final


def _from_records(folder: Path, reading: ReadSettings) -> Snapshot:
    follower = Follower(folder)
    follower.catch_up()
    if follower.attempt is None:
        found = " ".join(follower.warnings()) or "No rank has started yet."
        raise RankwiseError(f"{folder} holds no usable step records. {found} Watch a job with rankwise watch.")
    if follower.state != "running":
        follower.finish()
    windows = follower.undiagnosed()
    for window in windows[:1] + windows[1:][1 - _MOST_PROFILES_AT_ONCE :]:
        if any(trace_path(folder, window.first, 0).parent.glob("rank*_trace.json*")):
            follower.story.add_diagnosis(window.name, diagnose_window(folder, window.first, window.name, reading))
    return take_snapshot(follower, follower.found(read_alerts(folder)))


def _as_analysis(snapshot: Snapshot) -> AnalysisData:
    lateness_us = dict(enumerate(snapshot.lateness_us))
    ranks = (
        Rank.untraced(rank, host, caused_wait_us=lateness_us.get(rank, 0.0) * (snapshot.world_size - 1))
        for rank, host in sorted(snapshot.hosts.items())
    )
    return AnalysisData(
        schema=SCHEMA,
        world_size=snapshot.world_size,
        steps=snapshot.steps,
        step_us=snapshot.step_us,
        step_kinds=(),
        verdict=snapshot.verdict,
        conclusive=snapshot.conclusive,
        findings=snapshot.findings,
        warnings=snapshot.warnings,
        missing_ranks=tuple(rank for rank in range(snapshot.world_size) if rank not in snapshot.hosts),
        replay_error=None,
        profiler_overhead_us=None,
        critical_path=CriticalPath({}, {}, None, ()),
        collectives=Collectives(matched=0, unmatched=0, groups=(), bandwidth=(), longest_waits=()),
        ranks=tuple(ranks),
        source="steps",
        run=snapshot.run,
    )


def diagnose_window(folder: Path, first_step: int, name: str, reading: ReadSettings) -> Diagnosis:
    """Saves the diagnosis and its page, where the folder can be written to."""
    path = diagnosis_path(folder, name)
    result = None
    try:
        loaded = load(find_files(trace_path(folder, first_step, 0).parent), None, reading)
        result = Analysis._of(diagnose(loaded.study), loaded)
        totals = compare(loaded.study, loaded.study)  # a comparison has each table for the average step
        work = sorted(totals.kernels or totals.operators, key=lambda row: -row.after_us)[:_MOST_WORK_NAMES]
        diagnosis = Diagnosis(
            verdict=result.verdict,
            conclusive=result.conclusive,
            step_us=result.step_us or 0.0,
            findings=result.findings,
            is_pipeline=bool(loaded.study.layout.stage),
            kinds_us={row.name: row.after_us for row in totals.kinds if row.name != "wait"},
            work_us={row.name: row.after_us for row in work},
        )
    except RankwiseError as error:
        diagnosis = Diagnosis(f"The profile cannot be used. {error}")
    with suppress(RankwiseError):
        if result:
            result.write_html(path.with_suffix(".html"))
    with suppress(RankwiseError), atomic(path) as file:
        file.write(msgspec.json.encode(diagnosis))
    return diagnosis


if __name__ == "__main__":
    workers = max(min(usable_cores() // 4, _MOST_WORKERS), 1)
    diagnose_window(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], ReadSettings(workers=workers, cache=False))
