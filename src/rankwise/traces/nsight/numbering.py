"""Gives each process in a set of exports its rank, and each of NCCL's communicators its members.

Exports that were recorded at the same time are one job's. Their ranks come from the first of these that is known:

1. NCCL's own ranks, in a communicator that every process belongs to.
2. Each launch's number, from its launcher or else from a name such as `rank3.sqlite`. Within a launch, ranks go by
   device.
3. The order of the hosts' names. That is a guess, and a warning says so.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.core.collectives import MOST_RANKS, Members, members_of, mesh_shapes
from rankwise.inputs.filenames import rank_in_name
from rankwise.inputs.sources import Source
from rankwise.traces.nsight.database import ID_MASK
from rankwise.traces.nsight.place import LAUNCHERS, RANKS_PER_LAUNCH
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
    """A file that repeats a device of one host is another recording, or a copy."""
    jobs: list[list[SurveyedFile]] = []
    job_end_ns = 0
    taken: set[tuple[object, ...]] = set()
    for file in sorted(files, key=lambda file: file.survey.start_ns):
        survey = file.survey
        places = {(survey.place.host, process.device, *survey.place.numbers.items()) for process in survey.processes}
        is_later = survey.start_ns > job_end_ns + _SAME_TIME_NS
        if not jobs or is_later or (places & taken and not _is_another_process(survey, jobs[-1])):
            jobs.append([])
            job_end_ns, taken = 0, set()
        jobs[-1].append(file)
        job_end_ns = max(job_end_ns, survey.end_ns)
        taken |= places
    return jobs


def _is_another_process(survey: Survey, job: list[SurveyedFile]) -> bool:
    """Where each process is shown only its own device, they all call it 0. Those run at once, under different ids."""
    ids = {process.id for process in survey.processes}
    on_same_host = [file.survey for file in job if file.survey.place.host == survey.place.host]
    return all(
        survey.start_ns < other.end_ns and ids.isdisjoint(process.id for process in other.processes)
        for other in on_same_host
    )


def _sources(job: list[SurveyedFile], lost_launches: int) -> Iterator[Source]:
    job = sorted(job, key=_natural_order)
    members = [(file, process) for file in job for process in file.survey.processes]
    processes = [process for _, process in members]
    per_launch = max(_stated_ranks(file) or len(file.survey.processes) for file in job)
    numbers = _launch_numbers(job)
    launches = dict(zip(numbers or range(len(job)), job, strict=True))

    def ranks_before(launch: int) -> int:
        """A launch that does not say how many ranks it has, or has no export, is taken to be like the largest."""
        fewer = (
            per_launch - (_stated_ranks(file) or per_launch) for number, file in launches.items() if number < launch
        )
        return launch * per_launch - sum(fewer)

    stated_size = max(ranks_before(_launch_count(job, per_launch)), _largest_communicator(processes))
    ranks = _nccl_ranks(processes, stated_size)
    is_order_guessed = ranks is None and numbers is None and len(job) + lost_launches > 1
    if ranks is None:
        ranks = []
        for launch, file in launches.items():
            first = launch if per_launch == 1 else ranks_before(launch)
            ranks += [first + position for position in _positions(file.survey.processes, per_launch)]
    least_size = max(max(ranks) + 1, 0 if stated_size else len(processes) + lost_launches * per_launch)
    world_size = min(max(stated_size, least_size), MOST_RANKS)
    groups = _groups(dict(zip(ranks, processes, strict=True)), world_size)
    for (file, process), rank in zip(members, ranks, strict=True):
        part = NsightRank(
            process=process.id,
            device=process.device,
            rank=rank,
            world_size=world_size,
            host=file.survey.place.host,
            base_ns=file.survey.base_ns,
            groups=tuple((group_name(key), groups[key]) for key in sorted(process.communicators) if key in groups),
            is_order_guessed=is_order_guessed,
            is_size_guessed=stated_size < least_size,
        )
        source = file.source._replace(part=part, expected=True)
        if len(file.survey.processes) > 1:
            process_name = f" (process {process.id & ID_MASK})"
            source = source._replace(
                path=source.path.with_name(source.path.name + process_name), name=source.name + process_name
            )
        yield source


def _stated_ranks(file: SurveyedFile) -> int:
    """How many ranks its launch has, or 0."""
    stated = file.survey.place.numbers.get(RANKS_PER_LAUNCH, 0)
    return stated and max(stated, len(file.survey.processes))


def _natural_order(file: SurveyedFile) -> tuple[object, ...]:
    """So that node10 follows node9."""
    host = re.sub(r"\d+", lambda number: number[0].zfill(20), file.survey.place.host or "")
    first = file.survey.processes[0]
    return host, first.device, first.id, file.source.name


def _nccl_ranks(processes: list[Process], world_size: int) -> list[int] | None:
    """By process, from the first communicator that has the whole world."""
    for key, first_use in processes[0].communicators.items():
        ranks = [process.communicators.get(key, CommunicatorUse()).rank for process in processes]
        known = [rank for rank in ranks if rank is not None]
        if first_use.size == world_size and len(set(known)) == len(processes):
            return known
    return None


def _largest_communicator(processes: list[Process]) -> int:
    return max((use.size or 0 for process in processes for use in process.communicators.values()), default=0)


def _launch_numbers(job: list[SurveyedFile]) -> list[int] | None:
    """By file, from the first way of numbering that gives each a number of its own."""
    ways = [[file.survey.place.numbers.get(name) for file in job] for name, _ in LAUNCHERS]
    if all(len(file.survey.processes) == 1 for file in job):
        ways.append([place and place[1] for place in (rank_in_name(file.source.path) for file in job)])
    for numbers in ways:
        known = [number for number in numbers if number is not None]
        if len(set(known)) == len(job):
            return known
    return None


def _launch_count(job: list[SurveyedFile], per_launch: int) -> int:
    """0 if no launcher says. Above a launch of several ranks, WORLD_SIZE may count either hosts or ranks."""
    names = [name for _, name in LAUNCHERS if name != "WORLD_SIZE" or per_launch == 1]
    return next((count for name in names for file in job if (count := file.survey.place.numbers.get(name))), 0)


def _positions(processes: list[Process], per_launch: int) -> list[int]:
    """Within a launch. Where one of its ranks left no work, the devices show which."""
    devices = [process.device for process in processes]
    if len(set(devices)) == len(devices) and all(0 <= device < per_launch for device in devices):
        return devices
    return list(range(len(processes)))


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
