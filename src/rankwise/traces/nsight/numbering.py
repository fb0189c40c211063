"""Sorts exports into jobs, and gives each process its rank and each of NCCL's communicators its members.

Exports that were recorded at the same time are one job's, unless their launchers' numbers say otherwise.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.core.collectives import Members, members_of, mesh_shapes
from rankwise.inputs.sources import Source
from rankwise.traces.nsight.database import ID_MASK
from rankwise.traces.nsight.launches import place_ranks
from rankwise.traces.nsight.survey import CommunicatorUse, Process, Survey

# Hosts' clocks differ, and their recordings begin up to seconds apart.
_SAME_TIME_NS = 5 * 10**9


class SurveyedFile(NamedTuple):
    source: Source
    survey: Survey


@dataclass(frozen=True)
class NsightRank:
    """One process of an export, with all that only the other processes could tell of it."""

    process: int
    device: int
    rank: int
    world_size: int
    job_id: int
    host: str | None
    base_ns: int
    groups: tuple[tuple[str, Members], ...]  # its communicators, with the members in NCCL's order
    is_order_guessed: bool
    is_size_guessed: bool


def group_name(communicator: int) -> str:
    """As NCCL's log gives a communicator's hash."""
    return f"0x{communicator:x}"


def number_ranks(files: list[SurveyedFile], unreadable: list[Source]) -> Iterator[Source]:
    """A source for each rank. An unreadable file that is named like a job's files counts as one of its launches."""
    for job in _recorded_together(files):
        patterns = {_name_pattern(file.source) for file in job}
        lost_launches = sum(_name_pattern(source) in patterns for source in unreadable)
        yield from _sources(job, lost_launches)


def _name_pattern(source: Source) -> str:
    return re.sub(r"\d+", "#", str(source.path))


def _recorded_together(files: list[SurveyedFile]) -> list[list[SurveyedFile]]:
    """Where several jobs ran at once, a file joins the one that it shares a communicator with."""
    jobs: list[_Job] = []
    running: list[_Job] = []
    for file in sorted(files, key=lambda file: file.survey.start_ns):
        running = [job for job in running if file.survey.start_ns <= job.end_ns + _SAME_TIME_NS]
        fitting = [job for job in running if job.has_room_for(file.survey)]
        if not fitting:
            fitting = [_Job()]
            jobs += fitting
            running += fitting
        communicators = _communicators(file.survey)
        max(fitting, key=lambda job: not job.communicators.isdisjoint(communicators)).add(file)
    return [job.files for job in jobs]


@dataclass
class _Job:
    files: list[SurveyedFile] = field(default_factory=list)
    end_ns: int = 0
    communicators: set[int] = field(default_factory=set)
    launches: set[frozenset[tuple[str, int]]] = field(default_factory=set)
    by_host: dict[str | None, list[Survey]] = field(default_factory=lambda: defaultdict(list))

    def add(self, file: SurveyedFile) -> None:
        self.files.append(file)
        self.end_ns = max(self.end_ns, file.survey.end_ns)
        self.communicators |= _communicators(file.survey)
        self.launches.add(frozenset(file.survey.place.numbers.items()))
        self.by_host[file.survey.place.host].append(file.survey)

    def has_room_for(self, survey: Survey) -> bool:
        """Not for a second launch of one number, nor for a later recording or a copy of one on the same host."""
        numbers = survey.place.numbers
        # Only these two are sure to differ between a job's launches. Slurm's may be those of a launcher above them.
        is_numbered = "RANK" in numbers or "--node_rank" in numbers or numbers.get("--nnodes") == 1
        if is_numbered and frozenset(numbers.items()) in self.launches:
            return False
        ids = {process.id for process in survey.processes}
        return all(
            ids.isdisjoint(process.id for process in other.processes)
            and (survey.start_ns < other.end_ns or numbers != other.place.numbers)
            for other in self.by_host[survey.place.host]
            if not is_numbered
        )


def _communicators(survey: Survey) -> set[int]:
    return {key for process in survey.processes for key in process.communicators}


def _sources(job: list[SurveyedFile], lost_launches: int) -> Iterator[Source]:
    job = sorted(job, key=_natural_order)
    members = [(file, process) for file in job for process in file.survey.processes]
    processes = [process for _, process in members]
    placed = place_ranks([file.survey for file in job], [file.source.path for file in job], lost_launches)
    groups = _groups(dict(zip(placed.ranks, processes, strict=True)), placed.world_size)
    job_id = zlib.crc32(repr([(file.survey.place.host, process.id) for file, process in members]).encode())
    for (file, process), rank in zip(members, placed.ranks, strict=True):
        part = NsightRank(
            process=process.id,
            device=process.device,
            rank=rank,
            world_size=placed.world_size,
            job_id=job_id,
            host=file.survey.place.host,
            base_ns=file.survey.base_ns,
            groups=tuple((group_name(key), groups[key]) for key in sorted(process.communicators) if key in groups),
            is_order_guessed=placed.is_order_guessed,
            is_size_guessed=placed.is_size_guessed,
        )
        source = file.source._replace(part=part, expected=True)
        if len(file.survey.processes) > 1:
            process_name = f" (process {process.id & ID_MASK})"
            path = source.path.with_name(source.path.name + process_name)
            source = source._replace(path=path, name=source.name + process_name)
        yield source


def _natural_order(file: SurveyedFile) -> tuple[object, ...]:
    """So that node10 follows node9."""
    host = re.sub(r"\d+", lambda number: number[0].zfill(20), file.survey.place.host or "")
    first = file.survey.processes[0]
    return host, first.device, first.id, file.source.name


def _groups(processes: dict[int, Process], world_size: int) -> dict[int, Members]:
    """By communicator: its members, where the ranks that used it tell."""
    uses: dict[int, dict[int, CommunicatorUse]] = defaultdict(dict)  # by communicator, and by rank
    for rank, process in processes.items():
        for key, use in process.communicators.items():
            uses[key][rank] = use
    is_whole_job = len(processes) == world_size
    shapes = [] if is_whole_job else mesh_shapes(world_size)
    groups = {}
    for key, by_rank in uses.items():
        size = max(use.size or 0 for use in by_rank.values())
        least_size = max(size, 2, *(use.highest_peer + 1 for use in by_rank.values()))
        if len(by_rank) == size or (is_whole_job and len(by_rank) >= least_size):
            has_ranks = all(use.rank is not None for use in by_rank.values())
            order = {rank: (use.rank or 0) if has_ranks else rank for rank, use in by_rank.items()}
            groups[key] = members_of(sorted(order, key=order.__getitem__))
            continue
        possible = [shape for shape in shapes if least_size <= shape[0] <= (size or world_size)]
        if members := _only_mesh_group(set(by_rank), processes.keys(), possible):
            groups[key] = members
    return groups


def _only_mesh_group(users: set[int], present: AbstractSet[int], shapes: list[tuple[int, int]]) -> Members | None:
    """Ranks with no export may be members too. If only one group of a device mesh fits the users, it is that one."""
    rank = min(users)
    firsts = ((rank - rank // stride % size * stride, size, stride) for size, stride in shapes)
    candidates = (range(first, first + size * stride, stride) for first, size, stride in firsts)
    fitting = [
        group
        for group in candidates
        if all(user in group for user in users) and users.issuperset(filter(present.__contains__, group))
    ]
    return fitting[0] if len(fitting) == 1 else None
