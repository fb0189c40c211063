"""From paths to one job's study, with a warning for all that was lost or repaired on the way."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.summary import RankSummary
from rankwise.analysis.study import Study, study
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing, numbered
from rankwise.core.urls import without_secrets
from rankwise.inputs.discover import Paths, discover, listed
from rankwise.inputs.pool import usable_workers
from rankwise.inputs.sources import Source
from rankwise.pipeline.job_choice import choose_job
from rankwise.pipeline.jobs import locate, sort_into_jobs
from rankwise.pipeline.workers import ReadFailure, ReadSettings, check_settings, read_source, summarise_all
from rankwise.records.run_folder import LOG_NAME, SNAPSHOT
from rankwise.records.step_log import STEPS
from rankwise.traces.columns import Trace
from rankwise.traces.readers import split_into_ranks

NEEDS_TRACES = "This needs traces: run rankwise record without --collectives-only."

# How many of each a message spells out.
_MOST_NAMES = 3
_MOST_WARNINGS = 3


@dataclass(frozen=True)
class LoadedJob:
    """A study, and the way back to its traces for whatever needs single events."""

    study: Study
    sources: dict[str, Source]  # by name
    step_marker: str | None
    label: str  # what the user named
    workers: int | None
    captures: dict[str, int | None]  # the traces of graphs' captures that lay beside the job's, with their ranks

    def traces(self, ranks: Iterable[int] | None = None) -> Iterator[tuple[Recording, Trace]]:
        """Reads these ranks' traces again, one at a time, with every operator's inputs."""
        recordings = [recording for window in self.study.recordings for recording in window]
        present = {recording.rank for recording in recordings}
        wanted = present if ranks is None else set(ranks)
        if absent := wanted - present:
            raise RankwiseError(
                f"There is no usable trace for {numbered('rank', absent)}. Choose among {numbered('rank', present)}."
            )
        read = partial(read_again, every_input=True, processes=usable_workers(self.workers))
        return (
            (recording, read(self.sources[recording.path], recording, self.step_marker))
            for recording in recordings
            if recording.rank in wanted
        )


def read_again(
    source: Source, recording: Recording, step_marker: str | None, *, every_input: bool, processes: int = 1
) -> Trace:
    trace = read_source(source, step_marker, every_input=every_input, processes=processes)
    expected = (recording.summary.origin_ns, recording.summary.damage.event_count)
    if isinstance(trace, ReadFailure) or (trace.origin_ns, trace.damage.event_count) != expected:
        raise RankwiseError(f"{recording.path} has changed or gone since it was analysed. Analyse it again.")
    return trace


@dataclass(frozen=True)
class InputFiles:
    """The files under the paths that the user named."""

    names: list[str]  # those paths, without any secrets
    candidates: list[Source]  # the files that may be traces
    logs: list[Source]  # collective records
    warnings: list[str]  # about what could not be listed

    @property
    def only_collectives(self) -> bool:
        """Whether there are collective records and nothing like a trace. Only `analyze` can work from those."""
        return bool(self.logs) and not any(source.expected for source in self.candidates)

    @property
    def label(self) -> str:
        """What messages call them."""
        return listing(self.names, _MOST_NAMES)


def watched_folder(names: list[str]) -> Path | None:
    """The folder of a run that `watch` has recorded, if that or its step records are all that was named."""
    if len(names) != 1 or "://" in names[0]:
        return None
    folder = Path(os.path.expanduser(names[0]))  # noqa: PTH111 (Path raises for an unknown user)
    with suppress(OSError):
        for place in (folder, folder.parent) if folder.name == STEPS else (folder,):
            if any((place / STEPS).glob("rank*.steps")) or ((place / STEPS).is_dir() and (place / SNAPSHOT).is_file()):
                return place
    return None


def find_files(paths: Paths) -> InputFiles:
    names = listed(paths)
    sources, warnings = discover(names)
    return InputFiles(
        names=[without_secrets(name) for name in names],
        candidates=[source for source in sources if not LOG_NAME.fullmatch(source.path.name)],
        logs=[source for source in sources if LOG_NAME.fullmatch(source.path.name)],
        warnings=warnings,
    )


def load(files: InputFiles, job: int | None, reading: ReadSettings, job_flag: str = "--job") -> LoadedJob:
    """The study of one job's traces. `job_flag` is the option that messages name for choosing among several jobs."""
    if files.only_collectives:
        raise RankwiseError(f"{files.label} holds collective records and no traces. {NEEDS_TRACES}")
    check_settings(reading)
    ranks, unreadable = split_into_ranks(files.candidates, reading.workers)
    if unreadable and not ranks:
        raise RankwiseError(f"No usable trace in {files.label}. {_first_warnings(files.warnings + unreadable)}")
    if not ranks:
        raise RankwiseError(_nothing_usable(files, files.warnings))
    files = replace(files, candidates=ranks, warnings=files.warnings + unreadable)
    summaries, warnings = _read_summaries(files, reading)
    shown = {source.path: source.name for source in files.candidates}
    captures = _captures_among(summaries)
    traces, copies = locate({path: summary for path, summary in summaries.items() if path not in captures})
    chosen = choose_job(sort_into_jobs(traces), job, label=files.label, shown=shown, flag=job_flag)

    used = {trace.path for trace in chosen.traces}
    repairs = []
    for copy, original in copies:
        if original in used:
            repairs.append(f"{shown[copy]} is a copy of {shown[original]}, and is passed over.")
    for trace in chosen.traces:
        # Files in different windows often have the same name.
        name = trace.path.name if len(chosen.windows) == 1 else shown[trace.path]
        damage = trace.summary.damage
        has_lost_events = damage.stopped or damage.lost_passages or damage.doubled
        (warnings if has_lost_events else repairs).extend(_damage_warnings(trace.summary, name))

    recordings = [
        [Recording(shown[trace.path], trace.rank or 0, trace.epoch_ns, trace.summary) for trace in window]
        for window in chosen.windows
    ]
    return LoadedJob(
        study=study(recordings, chosen.world_size, tuple(warnings), tuple(repairs)),
        sources={source.name: source for source in files.candidates},
        step_marker=reading.step_marker,
        workers=reading.workers,
        captures={shown[path]: rank for path, rank in captures.items()},
        label=f"{files.label}, job {job}" if job else files.label,
    )


def _captures_among(summaries: dict[Path, RankSummary]) -> dict[Path, int | None]:
    """The traces that capture graphs and launch none, with their ranks. Beside one that does, they are no job."""
    if not any(summary.in_graphs.any() for summary in summaries.values()):
        return {}
    return {
        path: summary.header.rank
        for path, summary in summaries.items()
        if summary.captures_graphs and not summary.in_graphs.any()
    }


def _read_summaries(files: InputFiles, reading: ReadSettings) -> tuple[dict[Path, RankSummary], list[str]]:
    """The summaries of the usable traces, and warnings about the rest. Raises if none is usable."""
    summaries: dict[Path, RankSummary] = {}
    failures: list[tuple[Source, ReadFailure]] = []
    for source, result in zip(files.candidates, summarise_all(files.candidates, reading), strict=True):
        if not isinstance(result, ReadFailure):
            summaries[source.path] = result
        elif result.is_trace or source.expected:
            failures.append((source, result))
    warnings = files.warnings + [f"{source.name} cannot be read: {failure.reason}." for source, failure in failures]
    if summaries:
        return summaries, warnings
    for source, failure in failures:
        if failure.lacks_step_marker:  # the trace is sound, so the advice to record again would mislead
            raise RankwiseError(f"{source.name}: {failure.reason}.")
    raise RankwiseError(_nothing_usable(files, warnings))


def _first_warnings(warnings: list[str]) -> str:
    text = " ".join(warnings[:_MOST_WARNINGS])
    if len(warnings) > _MOST_WARNINGS:
        text += f" So it goes for {len(warnings) - _MOST_WARNINGS:,} more."
    return text


def _nothing_usable(files: InputFiles, warnings: list[str]) -> str:
    if warnings:
        found = _first_warnings(warnings)
    elif files.candidates:
        found = f"None of the {count(len(files.candidates), 'file')} there is a profiler trace."
    else:
        found = "It holds no files."
    return (
        f"No usable trace in {files.label}. {found} Record with rankwise record, or with torch.profiler and its "
        "export_chrome_trace or tensorboard_trace_handler."
    )


def _damage_warnings(summary: RankSummary, name: str) -> list[str]:
    damage = summary.damage
    notes = []
    if damage.repairs:
        faults = listing([f"{number:,} with {fault}" for fault, number in sorted(damage.repairs.items())])
        notes.append(f"repaired {count(sum(damage.repairs.values()), 'event')} ({faults})")
    if damage.lost_passages:
        notes.append(f"left out {count(damage.lost_passages, 'damaged passage')}, each of one event or more")
    if damage.bad_times:
        notes.append(f"left out {count(damage.bad_times, 'event')} with an impossible time")
    if damage.doubled:
        notes.append("a second trace follows the first and was not read. Give each rank a file of its own")
    if summary.clipped:
        notes.append(f"cut short {count(summary.clipped, 'kernel')} that ran far past the next on the stream")
    warnings = [f"{name}: {'; '.join(notes)}."] if notes else []
    if damage.stopped:
        text = f"{name} is truncated: {damage.stopped}, after {count(damage.event_count, 'event')}."
        if summary.steps.marked:
            text += f" Whole: {numbered('step', summary.steps.number.tolist())}."
        if summary.cut_steps:
            text += f" Left out: {numbered('step', summary.cut_steps)}."
        warnings.append(text)
    return warnings
