"""Python stacks of a job's ranks: whose code a frame is, which ranks are in the same place, and who holds up the rest.

A stack is a tuple of lines like `/job/train.py:8 in load_batch`, with the innermost first.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from rankwise.core.confidence import Confidence
from rankwise.core.text import capitalised, listing, numbered, short_name

Stack = tuple[str, ...]

_OURS = re.compile(r"/rankwise/capture/")
_LIBRARY = re.compile(r"/(?:torch|torchinductor_[^/]*|lib/python[\d.]+(?!/(?:site|dist)-packages))/")
_PYTHON = re.compile(r"\.py:\d+ in ")
_WAITS = re.compile(
    r"/torch/(?:distributed/(?!checkpoint)|nn/parallel/|cuda/.* in synchronize)| in _engine_run_backward"
)
_GROUPS_IN_A_SENTENCE = 4
_FRAMEWORK_FILE = re.compile(
    r"^<(?!stdin|string|ipython)|(?:^|-packages/)(?:torch|triton|typing_extensions)[/.]|/torchinductor_[^/]*/"
    r"|/torch/(?:amp|autograd|cuda|distributed|nn|optim|utils|_\w+)[/.]|/python3\.\d+/(?!(?:site|dist)-packages)"
    r"|(?:^|/)rankwise/(?:capture|checkpoint|comms|core|embedding|graph|kernels|parallel)/"
)


@dataclass(frozen=True)
class StackGroup:
    """Ranks of a stuck job that are in the same place."""

    ranks: tuple[int, ...]
    state: str  # "waiting" for other ranks, "running", "silent", "ended", "failed" or "missing"
    stack: Stack  # innermost first


def without_rankwise(stack: Iterable[str]) -> Stack:
    return tuple(frame for frame in stack if not _OURS.search(frame))


def own_frames(stack: Iterable[str]) -> Stack:
    """The job's frames, as against those of PyTorch, Python's library, rankwise or C++."""
    return tuple(frame for frame in without_rankwise(stack) if _PYTHON.search(frame) and not _LIBRARY.search(frame))


@lru_cache(maxsize=1 << 12)
def is_own_file(path: str) -> bool:
    """Whether a file is the job's. The profiler gives paths from the folder that they are imported from."""
    package = path.partition("/")[0].removesuffix(".py")
    return not _FRAMEWORK_FILE.search(path) and package not in sys.stdlib_module_names


def source_line(file: str, line: int | str, function: str) -> str:
    """`train.py:8 in step`. A line that is known only roughly is a text such as `8-10`, and an unknown one is 0."""
    return f"{file}:{line} in {function}" if line else f"{file} in {function}"


def short_frame(frame: str) -> str:
    """Without its folders, which may differ between hosts."""
    return frame.rpartition("/")[2]


def place_of(stack: Stack) -> str:
    """The job's innermost frame, and the library's where it is inside one. Empty for an empty stack."""
    frames = [short_name(short_frame(frame), 100) for frame in (*own_frames(stack)[:1], *stack[:1])]
    if len(set(frames)) < 2 or _WAITS.search(stack[0]):
        return frames[0] if frames else ""
    return f"{frames[0]} (inside {frames[1]})"


def state_of_live_rank(stack: Stack) -> str:
    return "waiting" if stack and _WAITS.search(stack[0]) else "running"


def grouped(places: Iterable[tuple[str, Stack]]) -> list[StackGroup]:
    """From each rank's state and stack, in order of rank. Those that do not wait come first, and then the smallest."""
    ranks: dict[tuple[str, Stack], list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        ranks[place].append(rank)
    groups = [StackGroup(tuple(members), state, stack) for (state, stack), members in ranks.items()]
    return sorted(groups, key=lambda group: (group.state == "waiting", group.state == "running", len(group.ranks)))


def is_tidying_up(groups: Sequence[StackGroup]) -> bool:
    """Whether some ranks have ended well, and the rest go on alone, as to save the final model."""
    states = {group.state for group in groups}
    return "ended" in states and states <= {"ended", "running"}


def culprits_among(groups: Sequence[StackGroup]) -> tuple[tuple[int, ...], Confidence]:
    def ranks_in(*states: str) -> tuple[int, ...]:
        return tuple(sorted(rank for group in groups if group.state in states for rank in group.ranks))

    world_size = sum(len(group.ranks) for group in groups)
    if 0 < len(gone := ranks_in("failed", "silent", "ended")) < world_size:
        return gone, Confidence.HIGH
    if ranks_in("waiting") and 0 < len(running := ranks_in("running")) <= world_size / 2:
        return running, Confidence.HIGH
    if missing := ranks_in("missing"):
        return missing, Confidence.LOW  # their hosts may just not share the folder
    # On a GPU, a rank may wait in any line that reads a tensor. So a majority in one place counts as waiting.
    largest = max(groups, key=lambda group: len(group.ranks))
    if world_size / 2 < len(largest.ranks) < world_size:
        others = ranks_in("running") if largest.state == "waiting" else sorted({*range(world_size)} - {*largest.ranks})
        return tuple(others), Confidence.LOW
    return (), Confidence.MEDIUM


def whereabouts(groups: Sequence[StackGroup]) -> str:
    """A sentence that says where the ranks are."""
    return f"{capitalised(listing([_whereabouts(group) for group in groups], _GROUPS_IN_A_SENTENCE))}."


def _whereabouts(group: StackGroup) -> str:
    has, is_ = ("has", "is") if len(group.ranks) == 1 else ("have", "are")
    at = f" at {place_of(group.stack)}" if group.stack else ""
    doing = {
        "missing": f"{has} no records",
        "ended": f"{has} ended",
        "failed": f"{has} ended with an error",
        "silent": f"{has} no heartbeat",
        "waiting": f"{is_} waiting{at}",
        "running": f"{is_}{at}" if at else f"{is_} busy",
    }
    return f"{numbered('rank', group.ranks)} {doing[group.state]}"
