"""From collective logs to their analysis."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial

from rankwise.analysis.long_run.diagnose import diagnose
from rankwise.analysis.long_run.summary import RecordSummary, summarise
from rankwise.analysis.results import AnalysisData
from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import count
from rankwise.inputs.pool import locally
from rankwise.inputs.sources import Source
from rankwise.pipeline.workers import ReadSettings
from rankwise.records.by_rank import RankFiles, by_rank, of_one_run
from rankwise.records.log_reader import Line, LogStream

# Of all ranks together. Each takes about 200 bytes while the analysis runs.
MOST_CALLS = 4_000_000


def analyze_records(sources: Iterable[Source], reading: ReadSettings) -> AnalysisData:
    files = by_rank(sources)
    parts = {each.logs[-1].name: each for each in files.values()}
    newest = [each.logs[-1] for each in files.values()]
    summaries, warnings = {}, []
    read = partial(_read, parts=parts, most_calls=MOST_CALLS // len(files))
    for done, (index, (summary, problem)) in enumerate(locally(read, newest, reading.workers), 1):
        warnings += [f"{newest[index].name} {problem}."] if problem else []
        if summary:
            summaries[summary.header.rank] = (summary, tuple(log.name for log in parts[newest[index].name].logs))
        if reading.progress:
            reading.progress(done, len(newest))
    if not summaries:
        raise RankwiseError(f"No usable collective records. {' '.join(warnings[:3])} Record the job again.")
    kept, notes = of_one_run({rank: summary.header for rank, (summary, _) in summaries.items()})
    names = {rank: summaries[rank][1] for rank in kept}
    return diagnose([summaries[rank][0] for rank in kept], names, sorted(warnings) + notes)


def _read(newest: Source, parts: dict[str, RankFiles], most_calls: int) -> tuple[RecordSummary | None, str | None]:
    try:
        with ExitStack() as stack:
            streams = [LogStream(stack.enter_context(log.open()), log.name) for log in parts[newest.name].logs]
            batches: Iterator[list[Line]] = (batch for stream in streams for batch in stream)
            summary = summarise(batches, most_calls)
    except OSError as error:
        return None, f"cannot be read: {reason_of(error)}"
    if summary is None:
        return None, "cannot be read: it has no header"
    damaged = sum(stream.damaged for stream in streams)
    return summary, f"has {count(damaged, 'damaged passage')}, left out" if damaged else None
