"""From paths to one job's study, with a warning for all that was lost or repaired on the way."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.study import Study, study
from rankwise.core.errors import MixedJobsError, RankwiseError
from rankwise.core.text import count, listing, numbered
from rankwise.core.urls import without_secrets
from rankwise.inputs.discover import Paths, discover, listed
from rankwise.inputs.sources import Source
from rankwise.pipeline.jobs import JobFiles, Located, locate, sort_into_jobs
from rankwise.pipeline.workers import ReadFailure, ReadSettings, read_source, summarise_all
from rankwise.records.run_folder import LOG_NAME
from rankwise.traces.columns import Trace

NEEDS_TRACES = "This needs traces: run rankwise record without --collectives-only."

_MOST_LISTED = 20


@dataclass(frozen=True)
class LoadedJob:
    """A study, and the way back to its traces for whatever needs single events."""

    study: Study
    sources: dict[str, Source]  # by name
    step_marker: str | None

    def traces(self, ranks: Iterable[int] | None = None) -> Iterator[tuple[Recording, Trace]]:
        """Reads these ranks' traces again, one at a time, with every operator's inputs."""
        recordings = [recording for window in self.study.recordings for recording in window]
        present = {recording.rank for recording in recordings}
        wanted = present if ranks is None else set(ranks)
        if absent := wanted - present:
            raise RankwiseError(
                f"There is no usable trace for {numbered('rank', absent)}. Choose among {numbered('rank', present)}."
            )
        return (self._reread(recording) for recording in recordings if recording.rank in wanted)

    def _reread(self, recording: Recording) -> tuple[Recording, Trace]:
        trace, summary = (
            read_source(self.sources[recording.path], self.step_marker, every_input=True),
            recording.summary,
        )
        expected = (summary.origin_ns, summary.damage.event_count)
        if isinstance(trace, ReadFailure) or (trace.origin_ns, trace.damage.event_count) != expected:
            raise RankwiseError(f"{recording.path} has changed or gone since it was analysed. Analyse it again.")
        return recording, trace


class OnlyCollectivesError(RankwiseError):
    """There are collective records and no traces. Only `analyze` can work from those."""

    def __init__(self, message: str, sources: tuple[Source, ...] = ()) -> None:
        super().__init__(message)
        self.sources = sources


def load(paths: Paths, job: int | None, reading: ReadSettings, job_flag: str = "--job") -> LoadedJob:
    sources, warnings = discover(listed(paths))
    names = [without_secrets(name) for name in listed(paths)]
    logs = tuple(source for source in sources if LOG_NAME.fullmatch(source.path.name))
    sources = [source for source in sources if not LOG_NAME.fullmatch(source.path.name)]
    if logs and not any(source.expected for source in sources):
        raise OnlyCollectivesError(f"{listing(names, 3)} holds collective records and no traces. {NEEDS_TRACES}", logs)
    shown = {source.path: source.name for source in sources}
    summaries: dict[Path, RankSummary] = {}
    for source, result in zip(sources, summarise_all(sources, reading), strict=True):
        if not isinstance(result, ReadFailure):
            summaries[source.path] = result
        elif result.is_trace or source.expected:
            warnings.append(f"{source.name} cannot be read: {result.reason}.")
    if not summaries and (unmarked := [each for each in warnings if "step marker" in each]):
        raise RankwiseError(unmarked[0].replace(" cannot be read", ""))
    if not summaries:
        raise RankwiseError(_nothing_usable(names, len(sources), warnings))
    traces, copies = locate(summaries)
    chosen = _choose(sort_into_jobs(traces), job, names, shown, job_flag)
    used = {trace.path for trace in chosen.traces}
    warnings += [
        f"{shown[copy]} is a copy of {shown[first]}, and is passed over." for copy, first in copies if first in used
    ]
    for trace in chosen.traces:
        warnings += _damage(trace, trace.path.name if len(chosen.windows) == 1 else shown[trace.path])
    recordings = [
        [Recording(shown[each.path], each.rank or 0, each.epoch_ns, each.summary) for each in window]
        for window in chosen.windows
    ]
    by_name = {source.name: source for source in sources}
    return LoadedJob(study(recordings, chosen.world_size, tuple(warnings)), by_name, reading.step_marker)


def _nothing_usable(names: list[str], files: int, warnings: list[str]) -> str:
    found = " ".join(warnings[:3]) + (f" So it goes for {len(warnings) - 3:,} more." if len(warnings) > 3 else "")
    found = found or (
        f"None of the {count(files, 'file')} there is a profiler trace." if files else "It holds no files."
    )
    return (
        f"No usable trace in {listing(names, 3)}. {found} Record with rankwise record, or with torch.profiler and its "
        "export_chrome_trace or tensorboard_trace_handler."
    )


def _choose(jobs: list[JobFiles], job: int | None, names: list[str], shown: dict[Path, str], flag: str) -> JobFiles:
    if job is not None and not 1 <= job <= len(jobs):
        raise RankwiseError(
            f"There is no job {job}: {listing(names, 3)} holds {count(len(jobs), 'job')}, counted from 1."
        )
    if job is not None or len(jobs) == 1:
        return jobs[(job or 1) - 1]
    inside = Counter(folder for each in jobs for folder in {up for trace in each.traces for up in trace.path.parents})
    lines = [f"{listing(names, 3)} holds {len(jobs)} different jobs. Choose one:"]
    for number, each in enumerate(jobs[:_MOST_LISTED], 1):
        paths = [trace.path for trace in each.traces]
        common = Path(os.path.commonpath(paths)) if len({path.is_absolute() for path in paths}) == 1 else None
        alone = common is not None and (len(paths) == 1 or inside[common] == 1)
        first = shown[paths[0]]
        folder = first[: len(first) - len(str(paths[0])) + len(str(common))]
        where = shlex.quote(folder) if alone else f"{first} and {count(len(paths) - 1, 'more file')}"
        lines.append(f"  {flag} {number}  {where} ({_describe(each)})")
    if len(jobs) > _MOST_LISTED:
        lines.append(f"  and {len(jobs) - _MOST_LISTED:,} more")
    lines.append(f"Add that {flag} option, or name that job's files or folder alone.")
    if sum(trace.rank is None for each in jobs for trace in each.traces) > 1:
        lines.append("Some traces state no rank. If they are one job's, put it in their names, as in rank3.json.")
    files = tuple(tuple(shown[trace.path] for trace in each.traces) for each in jobs)
    raise MixedJobsError("\n".join(lines), files)


def _describe(job: JobFiles) -> str:
    ranks = {trace.rank for trace in job.traces if trace.rank is not None}
    steps = [trace.summary.steps for trace in job.traces if trace.summary.steps.marked]
    numbers = {number for own in steps for number in own.number.tolist()}
    who = f"{numbered('rank', ranks)} of {job.world_size}" if ranks else "no rank"
    return f"{who}, {numbered('step', numbers) if numbers else 'no steps'}"


def _damage(trace: Located, name: str) -> list[str]:
    summary = trace.summary
    repairs, lost, untimely = summary.damage.repairs, summary.damage.lost_passages, summary.damage.bad_times
    notes = []
    if repairs:
        faults = listing([f"{number:,} with {fault}" for fault, number in sorted(repairs.items())])
        notes.append(f"repaired {count(sum(repairs.values()), 'event')} ({faults})")
    if lost:
        notes.append(f"left out {count(lost, 'damaged passage')}, each of one event or more")
    if untimely:
        notes.append(f"left out {count(untimely, 'event')} with an impossible time")
    if summary.damage.doubled:
        notes.append("a second trace follows the first and was not read. Give each rank a file of its own")
    if summary.clipped:
        notes.append(f"cut short {count(summary.clipped, 'kernel')} that ran far past the next on the stream")
    warnings = [f"{name}: {'; '.join(notes)}."] if notes else []
    if stopped := summary.damage.stopped:
        text = f"{name} is truncated: {stopped}, after {count(summary.damage.event_count, 'event')}."
        if summary.steps.marked:
            text += f" Whole: {numbered('step', summary.steps.number.tolist())}."
        if summary.cut_steps:
            text += f" Left out: {numbered('step', summary.cut_steps)}."
        warnings.append(text)
    return warnings
