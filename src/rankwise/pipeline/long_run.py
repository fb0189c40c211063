"""From collective logs to their analysis."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rankwise.analysis.results import AnalysisData
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import count
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.live.collectives.arrivals import line_up
from rankwise.live.collectives.coverage import compare_with_run, with_rest_of_run
from rankwise.live.collectives.diagnose import diagnose
from rankwise.live.collectives.findings import late_on_average
from rankwise.live.collectives.long_view import long_view
from rankwise.live.collectives.summary import RecordSummary, summarise
from rankwise.pipeline.load import LoadedJob
from rankwise.pipeline.results import RunChart
from rankwise.pipeline.workers import ReadSettings
from rankwise.records.by_rank import by_rank, of_one_run
from rankwise.records.log_reader import Line, LogStream
from rankwise.records.run_folder import COLLECTIVES

# Of all ranks together. Each takes about 200 bytes while the analysis runs.
MOST_CALLS = 4_000_000
_MOST_WARNINGS = 3  # that an error spells out
# Beside traces, every rank's records are read up to this size in all, which takes a few seconds.
_MOST_BYTES_BESIDE_TRACES = 64 << 20


class _RankResult(NamedTuple):
    summary: RecordSummary | None
    problem: str | None  # follows the file's name in a warning


def analyze_records(sources: Iterable[Source], reading: ReadSettings) -> tuple[AnalysisData, RunChart | None]:
    result, chart = diagnose(*_read_run(sources, reading))
    return result, RunChart(chart) if chart else None


def set_against_run(result: AnalysisData, loaded: LoadedJob, logs: list[Source], reading: ReadSettings) -> AnalysisData:
    """Checks the analysis of traces against the records that were written beside them, if any were."""
    folder = loaded.sources[loaded.study.recordings[0][0].path].path.parent.parent
    logs = [log for log in logs if log.path.parent.parent == folder]
    files = by_rank(logs)
    rank = next((rank for rank in loaded.study.job.ranks if rank in files), None)
    if rank is None:
        return result
    is_long = sum(log.size_bytes for log in logs) > _MOST_BYTES_BESIDE_TRACES
    try:
        summaries = _read_run(files[rank].logs if is_long else logs, reading._replace(progress=None))[0]
    except RankwiseError as error:
        return replace(
            result, warnings=(*result.warnings, f"The window was not compared with the rest of the run. {error}")
        )
    own = next((summary for summary in summaries if summary.header.rank == rank), None)
    coverage = own and compare_with_run(loaded.study, own.step_times, rank)
    if not coverage:
        return result
    if is_long:
        advice = f"For who was late in the rest of this long run, analyse its folder {COLLECTIVES} alone."
        return with_rest_of_run(replace(result, warnings=(*result.warnings, advice)), coverage, [])
    world_size = max(result.world_size, summaries[-1].header.rank + 1)
    groups = list(line_up(summaries))
    return with_rest_of_run(
        result, coverage, long_view(summaries, groups, world_size).findings, late_on_average(groups)
    )


def _read_run(
    sources: Iterable[Source], reading: ReadSettings
) -> tuple[list[RecordSummary], dict[int, tuple[str, ...]], list[str]]:
    """The ranks' summaries, the names of their files, and warnings."""
    # A rank's log may be in several files. A worker is handed the newest, and looks the others up by its name.
    rank_logs = [files.logs for files in by_rank(sources).values()]
    newest = [logs[-1] for logs in rank_logs]
    logs_by_newest = {logs[-1].name: logs for logs in rank_logs}
    read = partial(_read_rank, logs_by_newest=logs_by_newest, most_calls=MOST_CALLS // len(rank_logs))

    summaries: dict[int, RecordSummary] = {}
    file_names: dict[int, tuple[str, ...]] = {}
    warnings = []
    for done, (index, (summary, problem)) in enumerate(locally(read, newest, reading.workers), 1):
        if problem:
            warnings.append(f"{newest[index].name} {problem}.")
        if summary:
            summaries[summary.header.rank] = summary
            file_names[summary.header.rank] = tuple(log.name for log in rank_logs[index])
        if reading.progress:
            reading.progress(done, len(newest))
    if not summaries:
        reasons = " ".join(warnings[:_MOST_WARNINGS])
        raise RankwiseError(f"No usable collective records. {reasons} Record the job again.")

    ranks, notes = of_one_run({rank: summary.header for rank, summary in summaries.items()})
    return ([summaries[rank] for rank in ranks], {rank: file_names[rank] for rank in ranks}, sorted(warnings) + notes)


def _read_rank(newest: Source, logs_by_newest: dict[str, list[Source]], most_calls: int) -> _RankResult:
    try:
        with ExitStack() as stack:
            streams = [LogStream(stack.enter_context(log.open()), log.name) for log in logs_by_newest[newest.name]]
            batches: Iterator[list[Line]] = (batch for stream in streams for batch in stream)
            summary = summarise(batches, most_calls)
    except OSError as error:
        return _RankResult(None, f"cannot be read: {reason_of(error)}")
    if summary is None:
        return _RankResult(None, "cannot be read: it has no header")
    if damaged := sum(stream.damaged for stream in streams):
        return _RankResult(summary, f"has {count(damaged, 'damaged passage')}, left out")
    return _RankResult(summary, None)
