"""From collective logs to their analysis."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from rankwise.analysis.long_run.diagnose import diagnose
from rankwise.analysis.long_run.summary import RecordSummary, summarise
from rankwise.analysis.results import AnalysisData
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import count
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.pipeline.workers import ReadSettings
from rankwise.records.by_rank import by_rank, of_one_run
from rankwise.records.log_reader import Line, LogStream

# Of all ranks together. Each takes about 200 bytes while the analysis runs.
MOST_CALLS = 4_000_000
_MOST_WARNINGS = 3  # that an error spells out


class _RankResult(NamedTuple):
    summary: RecordSummary | None
    problem: str | None  # follows the file's name in a warning


def analyze_records(sources: Iterable[Source], reading: ReadSettings) -> AnalysisData:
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
    return diagnose(
        [summaries[rank] for rank in ranks], {rank: file_names[rank] for rank in ranks}, sorted(warnings) + notes
    )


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
