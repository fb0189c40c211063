"""Sorts traces into profiling windows, and windows into jobs."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from rankwise.analysis.rank.summary import RankSummary
from rankwise.inputs.filenames import in_window_folder, rank_in_name, run_folder

# Hosts' clocks differ by tens of milliseconds, and ranks start their profilers up to seconds apart.
_SAME_TIME_NS = 5 * 10**9


@dataclass(frozen=True)
class Located:
    path: Path
    summary: RankSummary
    rank: int | None
    epoch_ns: int


_Window = dict[int, Located]  # by rank


@dataclass(frozen=True)
class JobFiles:
    windows: list[list[Located]]

    @property
    def traces(self) -> list[Located]:
        return [trace for window in self.windows for trace in window]

    @property
    def world_size(self) -> int:
        return max(max(trace.summary.header.world_size or 0, (trace.rank or 0) + 1) for trace in self.traces)


def locate(summaries: dict[Path, RankSummary]) -> tuple[list[Located], list[tuple[Path, Path]]]:
    """Each trace with its rank and time, and apart from them each copy with its original."""
    named = {path: rank_in_name(path) for path in summaries}
    named |= _counted_off({path: own for path, own in summaries.items() if own.header.rank is None and not named[path]})
    width: Counter[Path] = Counter()
    bases: dict[Path, int] = {}
    for path, summary in summaries.items():
        width[path.parent] = max(width[path.parent], (named[path] or (0, 0))[1] + 1)
        if summary.header.base_ns is not None:
            bases[run_folder(path)] = summary.header.base_ns
    kept: dict[object, Located] = {}
    copies = []
    for path, summary in summaries.items():
        rank, place, base = summary.header.rank, named[path], summary.header.base_ns
        if rank is None and place is not None:
            rank = place[0] * width[path.parent] + place[1]
        if base is None and summary.damage.stopped:  # older traces keep it after the events
            base = bases.get(run_folder(path))
        trace = Located(path, summary, rank, (base or 0) + summary.origin_ns)
        content = (summary.length_ns, summary.damage.event_count, int(summary.graph.pieces.time.sum()))
        original = kept.setdefault((rank, summary.header, trace.epoch_ns, content), trace)
        if original is not trace:
            copies.append((path, original.path))
    return list(kept.values()), copies


def _counted_off(summaries: dict[Path, RankSummary]) -> dict[Path, tuple[int, int]]:
    """Files such as trace_0 to trace_7 are ranks, if they were all recorded at once."""
    series: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in summaries:
        series[path.parent, _pattern(path)].append(path)
    found: dict[Path, tuple[int, int]] = {}
    for paths in series.values():
        starts = [(summaries[path].header.base_ns or 0) + summaries[path].origin_ns for path in paths]
        ends = [start + summaries[path].length_ns for start, path in zip(starts, paths, strict=True)]
        for numbers in zip(*(map(int, re.findall(r"[0-9]+", path.name)) for path in paths), strict=False):
            if len(paths) > 1 and sorted(numbers) == list(range(len(paths))) and max(starts) < min(ends):
                found |= {path: (0, number) for path, number in zip(paths, numbers, strict=True)}
    return found


def sort_into_jobs(traces: list[Located]) -> list[JobFiles]:
    by_folder: dict[Path, list[_Window]] = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: (trace.rank or 0, trace.epoch_ns)):
        by_folder[trace.path.parent].append({trace.rank or 0: trace})
    windows = _merged([window for folder in sorted(by_folder) for window in _merged(by_folder[folder])])
    jobs: list[list[_Window]] = []
    for window in sorted(windows, key=lambda window: _first(window).epoch_ns):
        job = next((job for job in jobs if _continues(job, window)), None)
        if job is None:
            jobs.append(job := [])
        job.append(window)
    found = [JobFiles([[window[rank] for rank in sorted(window)] for window in job]) for job in jobs]
    return sorted(found, key=lambda job: min(trace.path for trace in job.traces))


def _first(window: _Window) -> Located:
    return next(iter(window.values()))


def _merged(parts: list[_Window]) -> list[_Window]:
    windows: list[_Window] = []
    for part in parts:
        own = _first(part)
        fits = [each for each in windows if each.keys().isdisjoint(part) and _same_window(_first(each), own)]
        if fits:
            min(fits, key=lambda each: _distance(_first(each), own)).update(part)
        else:
            windows.append(dict(part))
    return windows


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "#", path.name.lower().partition(".json")[0])


def _gap_ns(one: Located, other: Located) -> int:
    """Negative where the two overlap."""
    ends = [trace.epoch_ns + trace.summary.length_ns for trace in (one, other)]
    return max(one.epoch_ns, other.epoch_ns) - min(ends)


def _share_steps(one: Located, other: Located) -> bool:
    own, theirs = one.summary.steps, other.summary.steps
    return own.marked and theirs.marked and own.number[0] <= theirs.number[-1] and theirs.number[0] <= own.number[-1]


def _distance(one: Located, other: Located) -> tuple[bool, bool, bool, int]:
    apart = _gap_ns(one, other) > _SAME_TIME_NS
    alike = _pattern(one.path) == _pattern(other.path)
    return not _share_steps(one, other), apart, not alike, abs(one.epoch_ns - other.epoch_ns)


def _same_world(one: Located, other: Located) -> bool:
    own, theirs = one.summary.header, other.summary.header
    if own.world_size is None or theirs.world_size is None:
        return own.world_size == theirs.world_size or _pattern(one.path) == _pattern(other.path)
    return own.world_size == theirs.world_size and (
        own.backend == theirs.backend or None in (own.backend, theirs.backend)
    )


def _same_window(one: Located, other: Located) -> bool:
    if one.rank is None or other.rank is None or not _same_world(one, other):
        return False
    if in_window_folder(one.path) and in_window_folder(other.path) and one.path.parent.name != other.path.parent.name:
        return False
    own, theirs = one.summary.steps, other.summary.steps
    gap, shared = _gap_ns(one, other), _share_steps(one, other)
    if gap <= 0 or (gap <= _SAME_TIME_NS and (shared or not (own.marked and theirs.marked))):
        return True
    # A host's clock may be far off. Ranks that wait for each other still have steps of the same length.
    return (
        shared
        and abs(own.typical_ns - theirs.typical_ns) <= 0.1 * own.typical_ns
        and _pattern(one.path) == _pattern(other.path)
    )


def _continues(job: list[_Window], window: _Window) -> bool:
    """Whether a window is a later one of the same processes."""
    for earlier in reversed(job):
        if common := earlier.keys() & window.keys():
            return all(_same_process(earlier[rank], window[rank]) for rank in common)
    one, other = _first(job[-1]), _first(window)
    return _same_world(one, other) and _sibling_windows(one, other)


def _sibling_windows(one: Located, other: Located) -> bool:
    folders = in_window_folder(one.path) and in_window_folder(other.path) and one.path.parent != other.path.parent
    return folders and run_folder(one.path) == run_folder(other.path)


def _same_process(one: Located, other: Located) -> bool:
    own, theirs = one.summary, other.summary
    if not _same_world(one, other) or own.steps.marked != theirs.steps.marked:
        return False
    if _sibling_windows(one, other):
        return True
    if _gap_ns(one, other) < 0 or (own.process, own.header.host) != (theirs.process, theirs.header.host):
        return False
    # In containers every run may have the same pid, so the steps must move on, or the files be one series.
    if own.steps.marked and own.steps.number[-1] < theirs.steps.number[0]:
        return True
    return one.path.parent == other.path.parent and _pattern(one.path) == _pattern(other.path)
