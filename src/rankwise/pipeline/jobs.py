"""Sorts traces into profiling windows, and windows into jobs.

1. `locate` gives each trace a rank, from its header or else its file name, and sets exact copies aside.
2. Traces of different ranks of one world are a window if they were recorded at the same time. Those in one folder are
   put together first.
3. A window continues a job if its ranks are the same processes at a later time.
"""

import re
from bisect import bisect, insort
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rankwise.analysis.rank.summary import RankSummary
from rankwise.inputs.filenames import in_window_folder, rank_in_name, run_folder

# Hosts' clocks differ by tens of milliseconds, and ranks start their profilers up to seconds apart.
_SAME_TIME_NS = 5 * 10**9
# Where the clocks disagree, two ranks' typical steps must be within this share of each other to be one window's.
_SAME_STEP_SHARE = 0.1
# A trace is tried against this many windows on either side of it, and a window against this many jobs. That keeps a
# folder of thousands of unrelated traces from taking time by the square of their number.
_MOST_TRIED = 32

_SortKey = tuple[int, ...]
_Place = tuple[int, int]  # a pipeline stage, and a rank within it


@dataclass(frozen=True)
class Located:
    """A trace with its rank, if that is known, and its start in nanoseconds since the epoch."""

    path: Path
    summary: RankSummary
    rank: int | None
    epoch_ns: int


_Window = dict[int, Located]  # by rank


@dataclass(frozen=True)
class JobFiles:
    windows: list[list[Located]]  # in order of time, and each in order of rank

    @property
    def traces(self) -> list[Located]:
        return [trace for window in self.windows for trace in window]

    @property
    def world_size(self) -> int:
        return max(max(trace.summary.header.world_size or 0, (trace.rank or 0) + 1) for trace in self.traces)


def locate(summaries: dict[Path, RankSummary]) -> tuple[list[Located], list[tuple[Path, Path]]]:
    """Each trace with its rank and time, and apart from them each copy with its original."""
    named_ranks = _ranks_in_names(summaries)
    run_base_ns = {
        run_folder(path): summary.header.base_ns
        for path, summary in summaries.items()
        if summary.header.base_ns is not None
    }
    originals: dict[object, Located] = {}
    copies = []
    for path, summary in summaries.items():
        header = summary.header
        rank = named_ranks.get(path) if header.rank is None else header.rank
        base_ns = header.base_ns
        if base_ns is None and summary.damage.stopped:  # older traces keep it after the events
            base_ns = run_base_ns.get(run_folder(path))
        trace = Located(path, summary, rank, epoch_ns=(base_ns or 0) + summary.origin_ns)
        content = (summary.length_ns, summary.damage.event_count, int(summary.time_by_label.sum()))
        original = originals.setdefault((rank, header, trace.epoch_ns, content), trace)
        if original is not trace:
            copies.append((path, original.path))
    return list(originals.values()), copies


def _ranks_in_names(summaries: dict[Path, RankSummary]) -> dict[Path, int]:
    """The global rank of each trace whose path gives one."""
    places = {path: place for path in summaries if (place := rank_in_name(path))}
    unplaced = {path: summary for path, summary in summaries.items() if path not in places}
    places |= _numbered_series({path: summary for path, summary in unplaced.items() if summary.header.rank is None})
    ranks_per_stage: Counter[Path] = Counter()  # by folder
    for path, (_, rank) in places.items():
        ranks_per_stage[path.parent] = max(ranks_per_stage[path.parent], rank + 1)
    return {path: stage * ranks_per_stage[path.parent] + rank for path, (stage, rank) in places.items()}


def _numbered_series(summaries: dict[Path, RankSummary]) -> dict[Path, _Place]:
    """Files such as trace_0 to trace_7 are ranks, if they were all recorded at once."""
    series: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in summaries:
        series[path.parent, _name_pattern(path)].append(path)
    places: dict[Path, _Place] = {}
    for paths in series.values():
        if len(paths) < 2 or not _all_overlap([summaries[path] for path in paths]):
            continue
        # A name may hold several numbers. Take the first of each name together, then the second, and so on.
        numbers_by_file = [map(int, re.findall(r"[0-9]+", path.name)) for path in paths]
        for numbers in zip(*numbers_by_file, strict=False):
            if sorted(numbers) == list(range(len(paths))):
                places |= {path: (0, number) for path, number in zip(paths, numbers, strict=True)}
    return places


def _all_overlap(summaries: list[RankSummary]) -> bool:
    starts = [(summary.header.base_ns or 0) + summary.origin_ns for summary in summaries]
    ends = [start + summary.length_ns for start, summary in zip(starts, summaries, strict=True)]
    return max(starts) < min(ends)


def sort_into_jobs(traces: list[Located]) -> list[JobFiles]:
    """The jobs, in the order of their paths."""
    by_folder: dict[Path, list[_Window]] = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: (trace.rank or 0, trace.epoch_ns)):
        by_folder[trace.path.parent].append({trace.rank or 0: trace})
    folder_windows = [window for folder in sorted(by_folder) for window in _merged(by_folder[folder])]

    jobs = _in_jobs(sorted(_merged(folder_windows), key=lambda window: _first(window).epoch_ns))
    found = [JobFiles([[window[rank] for rank in sorted(window)] for window in job]) for job in jobs]
    return sorted(found, key=lambda job: min(trace.path for trace in job.traces))


def _first(window: _Window) -> Located:
    return next(iter(window.values()))


def _in_jobs(windows: list[_Window]) -> list[list[_Window]]:
    """A window can continue only a job that has one of its processes, or its run's folder."""
    jobs: list[list[_Window]] = []
    jobs_with: dict[object, list[int]] = defaultdict(list)
    for window in windows:
        marks = {mark for trace in window.values() for mark in _marks_of(trace)}
        candidates = sorted({index for mark in marks for index in jobs_with[mark][-_MOST_TRIED:]})
        index = next((index for index in candidates if _continues(jobs[index], window)), len(jobs))
        if index == len(jobs):
            jobs.append([])
        jobs[index].append(window)
        for mark in marks:
            if index not in jobs_with[mark][-_MOST_TRIED:]:
                jobs_with[mark].append(index)
    return jobs


def _marks_of(trace: Located) -> list[object]:
    process = (trace.rank or 0, trace.summary.process, trace.summary.header.host)
    return [process, run_folder(trace.path)] if in_window_folder(trace.path) else [process]


def _merged(fragments: list[_Window]) -> list[_Window]:
    """Puts each fragment of a window into the nearest window that it fits, or starts a new one with it."""
    windows: list[_Window] = []
    in_orders: tuple[list[tuple[_SortKey, int]], ...] = ([], [])
    for fragment in fragments:
        trace = _first(fragment)
        keys, near = _sort_keys(trace), set()
        for in_order, key in zip(in_orders, keys, strict=True):
            place = bisect(in_order, (key, 0))
            near |= {index for _, index in in_order[max(place - _MOST_TRIED, 0) : place + _MOST_TRIED]}
        lacking = (windows[index] for index in sorted(near) if windows[index].keys().isdisjoint(fragment.keys()))
        if fitting := [window for window in lacking if _same_window(_first(window), trace)]:
            nearest = min(fitting, key=lambda window: _distance(_first(window), trace))
            nearest.update(fragment)
        else:
            for in_order, key in zip(in_orders, keys, strict=True):
                insort(in_order, (key, len(windows)))
            windows.append(dict(fragment))
    return windows


def _sort_keys(trace: Located) -> tuple[_SortKey, _SortKey]:
    """A window's traces are near each other in time or, if the hosts' clocks are far off, in their steps."""
    job_id = trace.summary.header.job_id or 0
    return (job_id, trace.epoch_ns), (job_id, int(trace.summary.steps.number[0]), trace.epoch_ns)


def _name_pattern(path: Path) -> str:
    """`rank#_trace` from `rank3_trace.json.gz`."""
    return re.sub(r"\d+", "#", path.name.lower().partition(".json")[0])


def _named_alike(one: Located, other: Located) -> bool:
    return _name_pattern(one.path) == _name_pattern(other.path)


def _gap_ns(one: Located, other: Located) -> int:
    """Negative where the two overlap."""
    ends = [trace.epoch_ns + trace.summary.length_ns for trace in (one, other)]
    return max(one.epoch_ns, other.epoch_ns) - min(ends)


def _have_common_steps(one: Located, other: Located) -> bool:
    steps, other_steps = one.summary.steps, other.summary.steps
    if not (steps.marked and other_steps.marked):
        return False
    return steps.number[0] <= other_steps.number[-1] and other_steps.number[0] <= steps.number[-1]


class _Distance(NamedTuple):
    """How unlike two traces are. It compares as a tuple, so the earlier fields count for more."""

    no_common_steps: bool
    far_apart: bool
    named_differently: bool
    between_starts_ns: int


def _distance(one: Located, other: Located) -> _Distance:
    return _Distance(
        no_common_steps=not _have_common_steps(one, other),
        far_apart=_gap_ns(one, other) > _SAME_TIME_NS,
        named_differently=not _named_alike(one, other),
        between_starts_ns=abs(one.epoch_ns - other.epoch_ns),
    )


def _same_world(one: Located, other: Located) -> bool:
    header, other_header = one.summary.header, other.summary.header
    if header.job_id != other_header.job_id:
        return False
    same_size = header.world_size == other_header.world_size
    if header.world_size is None or other_header.world_size is None:
        return same_size or _named_alike(one, other)
    backends = (header.backend, other_header.backend)
    return same_size and (header.backend == other_header.backend or None in backends)


def _same_window(one: Located, other: Located) -> bool:
    if one.rank is None or other.rank is None or not _same_world(one, other):
        return False
    if in_window_folder(one.path) and in_window_folder(other.path) and one.path.parent.name != other.path.parent.name:
        return False
    steps, other_steps = one.summary.steps, other.summary.steps
    gap_ns = _gap_ns(one, other)
    common_steps = _have_common_steps(one, other)
    steps_disagree = steps.marked and other_steps.marked and not common_steps
    if gap_ns <= 0 or (gap_ns <= _SAME_TIME_NS and not steps_disagree):
        return True
    # A host's clock may be far off. Ranks that wait for each other still have steps of the same length.
    return (
        common_steps
        and abs(steps.typical_ns - other_steps.typical_ns) <= _SAME_STEP_SHARE * steps.typical_ns
        and _named_alike(one, other)
    )


def _continues(job: list[_Window], window: _Window) -> bool:
    """Whether a window is a later one of the same processes."""
    for earlier in reversed(job):
        if common_ranks := earlier.keys() & window.keys():
            return all(_same_process(earlier[rank], window[rank]) for rank in common_ranks)
    one, other = _first(job[-1]), _first(window)
    return _same_world(one, other) and _sibling_windows(one, other)


def _sibling_windows(one: Located, other: Located) -> bool:
    """Whether they are in folders such as `run/iteration_10` and `run/iteration_50`."""
    if not (in_window_folder(one.path) and in_window_folder(other.path)):
        return False
    return one.path.parent != other.path.parent and run_folder(one.path) == run_folder(other.path)


def _same_process(earlier: Located, later: Located) -> bool:
    before, after = earlier.summary, later.summary
    if not _same_world(earlier, later) or before.steps.marked != after.steps.marked:
        return False
    if _sibling_windows(earlier, later):
        return True
    if _gap_ns(earlier, later) < 0 or (before.process, before.header.host) != (after.process, after.header.host):
        return False
    # In containers every run may have the same pid, so the steps must move on, or the files be one series.
    if before.steps.marked and before.steps.number[-1] < after.steps.number[0]:
        return True
    return earlier.path.parent == later.path.parent and _named_alike(earlier, later)
