"""Works out the ranks of one job's processes, and the job's size. A launch is all that ran under one `nsys`.

The ranks come from the first of these that is known:

1. NCCL's own ranks, in a communicator that every process belongs to.
2. Each launch's number, from its launcher or else from a name such as `rank3.sqlite`. Within a launch, ranks go by
   device.
3. The order in which the launches are given. That is a guess.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rankwise.core.collectives import MOST_RANKS
from rankwise.inputs.filenames import rank_in_name
from rankwise.traces.nsight.place import LAUNCHERS, RANKS_PER_LAUNCH
from rankwise.traces.nsight.survey import CommunicatorUse, Process, Survey

# The names for the number of launches. Above torchrun, its own --nnodes knows better than WORLD_SIZE.
_COUNTS = ("--nnodes", *(count for _, count in LAUNCHERS))
# A lone task of Slurm or MPI may be one of several that were started side by side. Only these say that it is alone.
_COUNTS_OF_WHOLE_JOBS = ("--nnodes", "WORLD_SIZE")


class PlacedRanks(NamedTuple):
    ranks: list[int]  # by process, launch after launch
    world_size: int
    is_order_guessed: bool
    is_size_guessed: bool


def place_ranks(launches: list[Survey], paths: list[Path], lost_launches: int) -> PlacedRanks:
    """`lost_launches` is how many more exports there are, which cannot be read."""
    processes = [process for launch in launches for process in launch.processes]
    layout = _layout(launches)
    numbers = _launch_numbers(launches, paths)
    communicator_sizes = (use.size or 0 for process in processes for use in process.communicators.values())
    launchers_size = _size_from_launchers(launches, layout)
    stated_size = max([launchers_size, *communicator_sizes])

    nccl_ranks = _nccl_ranks(processes, stated_size)
    ranks = nccl_ranks or _ranks_by_launch(launches, numbers, layout)
    least_size = max(max(ranks) + 1, len(processes))
    if not stated_size:
        least_size = max(least_size, sum(layout.sizes) + lost_launches * layout.largest)
    # A launch that is smaller than the others, and does not say that it should be, may have lost a rank.
    unstated_sizes = [size for launch, size in zip(launches, layout.sizes, strict=True) if not _stated_size(launch)]
    may_lack_ranks = any(size < layout.largest for size in unstated_sizes)
    is_size_known = bool(nccl_ranks) or (stated_size >= least_size and not may_lack_ranks)
    # The largest communicator whose making was recorded may be only a part of the job.
    may_be_a_part = not launchers_size and stated_size <= len(processes) and _has_unseen_members(processes)
    return PlacedRanks(
        ranks=ranks,
        world_size=min(max(stated_size, least_size), MOST_RANKS),
        is_order_guessed=not nccl_ranks and not numbers and len(launches) + lost_launches > 1,
        is_size_guessed=may_be_a_part or not is_size_known,
    )


class _Layout(NamedTuple):
    largest: int  # the most ranks in one launch
    sizes: list[int]  # by launch
    positions: list[list[int]]  # by launch: each process's place among its ranks
    counts_ranks: bool  # RANK and WORLD_SIZE count ranks, and not launches


def _layout(launches: list[Survey]) -> _Layout:
    largest = max(_stated_size(launch) or len(launch.processes) for launch in launches)
    positions = [_positions(launch.processes, largest) for launch in launches]
    sizes = [_stated_size(launch) or within[-1] + 1 for launch, within in zip(launches, positions, strict=True)]
    return _Layout(largest, sizes, positions, counts_ranks=_counts_ranks(launches, largest, sum(sizes)))


def _size_from_launchers(launches: list[Survey], layout: _Layout) -> int:
    """0 if none says. A launch with no export is taken to be like the largest."""
    if layout.counts_ranks:
        return _stated(launches, "WORLD_SIZE")
    for name in _COUNTS:
        count = _stated(launches, name)
        if count > 1 or (count == 1 and name in _COUNTS_OF_WHOLE_JOBS):
            return sum(layout.sizes) + (count - len(launches)) * layout.largest
    return 0


def _ranks_by_launch(launches: list[Survey], numbers: list[int] | None, layout: _Layout) -> list[int]:
    if numbers and layout.counts_ranks and all("RANK" in launch.place.numbers for launch in launches):
        first_ranks = numbers
    else:
        sizes = dict(zip(numbers or range(len(layout.sizes)), layout.sizes, strict=True))
        smaller = {number: size for number, size in sizes.items() if size < layout.largest}
        first_ranks = [_ranks_before(number, layout.largest, smaller) for number in sizes]
    return [
        first + position for first, within in zip(first_ranks, layout.positions, strict=True) for position in within
    ]


def _stated(launches: list[Survey], name: str) -> int:
    return max(launch.place.numbers.get(name, 0) for launch in launches)


def _stated_size(launch: Survey) -> int:
    """How many ranks the launch has, or 0 if its launcher does not say."""
    stated = launch.place.numbers.get(RANKS_PER_LAUNCH, 0)
    return stated and max(stated, len(launch.processes))


def _counts_ranks(launches: list[Survey], largest: int, present: int) -> bool:
    """Whether RANK and WORLD_SIZE count ranks. Some schedulers set them to count hosts, for a launcher on each."""
    world_size = _stated(launches, "WORLD_SIZE")
    if not world_size or _stated(launches, "--nnodes"):
        return False
    is_first_rank = all(launch.place.numbers.get("RANK", 0) % largest == 0 for launch in launches)
    return is_first_rank and world_size % largest == 0 and world_size >= present


def _ranks_before(launch: int, largest: int, smaller: dict[int, int]) -> int:
    """`smaller` has the sizes of the launches below the largest. One with no export is taken to be that large."""
    return launch * largest - sum(largest - size for number, size in smaller.items() if number < launch)


def _nccl_ranks(processes: list[Process], world_size: int) -> list[int] | None:
    """By process, from the first communicator that has the whole world."""
    for key, first_use in processes[0].communicators.items():
        ranks = [process.communicators.get(key, CommunicatorUse()).rank for process in processes]
        known = [rank for rank in ranks if rank is not None]
        if first_use.size == world_size and len(set(known)) == len(processes):
            return known
    return None


def _has_unseen_members(processes: list[Process]) -> bool:
    """Whether a communicator has more members than used it here. One of unknown size is taken to have two at least."""
    users = Counter(key for process in processes for key in process.communicators)
    return any(
        users[key] < (use.size or max(2, use.highest_peer + 1))
        for process in processes
        for key, use in process.communicators.items()
    )


def _launch_numbers(launches: list[Survey], paths: list[Path]) -> list[int] | None:
    """From the first way of numbering that gives each launch a number of its own."""
    ways = [[launch.place.numbers.get(name) for launch in launches] for name, _ in LAUNCHERS]
    if all(len(launch.processes) == 1 for launch in launches):
        ways.append([place and place[1] for place in map(rank_in_name, paths)])
    for numbers in ways:
        known = [number for number in numbers if number is not None]
        if len(set(known)) == len(launches):
            return known
    return None


def _positions(processes: list[Process], largest: int) -> list[int]:
    """Within a launch. Where one of its ranks left no work, the devices show which."""
    devices = [process.device for process in processes]
    if len(set(devices)) == len(devices) and all(0 <= device < largest for device in devices):
        return devices
    return list(range(len(processes)))
