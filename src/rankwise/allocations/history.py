"""One device's allocations, whichever kind of file they came from.

Time is counted in positions. Position 0 is the state before the first event, and position `n` the state after event
`n`. A block is live from the position where it is born up to, but not at, the one where it dies.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.core.arrays import Floats, Ints, Mask
from rankwise.records.memory_notes import Category

MOST_REPLAYED_BLOCKS = 150_000  # of a longer history, fixes are replayed on the latest


class Phase(IntEnum):
    NONE = 0  # outside the others, or unknown
    FORWARD = 1
    BACKWARD = 2
    RECOMPUTE = 3  # a forward pass that checkpointing runs again
    OPTIMIZER = 4


class Site(NamedTuple):
    """Where in the program something was allocated or freed."""

    phase: Phase = Phase.NONE
    holds: Category | None = None  # where the place alone tells what the memory is for
    line: str = ""  # the job's own innermost
    operator: str = ""
    modules: tuple[str, ...] = ()  # outermost first
    frames: tuple[str, ...] = ()  # the job's own and the modules, outermost first
    takes_gradients: bool = False  # autograd or FSDP is storing a parameter's gradient
    in_loss: bool = False  # in a cross-entropy
    is_sharded: bool = False  # in FSDP or ZeRO
    in_pipeline: bool = False


UNKNOWN_SITE = 0  # the index of the empty `Site()`, with which every history's sites begin


class Blocks(NamedTuple):
    """In order of birth."""

    size: Ints
    born: Ints
    died: Ints  # one past the last position, for a block that outlives the history
    site: Ints


class ModuleCall(NamedTuple):
    """One forward call of a module. It made the blocks that were born from `first` to `last`."""

    name: str  # its class, or where it is called
    instance: str  # which of that class it is, where that is known
    first: int
    last: int


class Failure(NamedTuple):
    """A request that the allocator could not meet."""

    position: int
    requested_bytes: int
    free_bytes: int | None  # on the device, outside the allocator
    site: Site


@dataclass
class History:
    device: str
    blocks: Blocks
    sites: list[Site]
    time_us: Floats  # by position
    freed_at: Ints  # by block: the site of its free. Known for the blocks of backward passes, or else -1
    step_starts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # and the last step's end
    first_step: int | None = None  # its number in the job
    steps_are_marked: bool = True  # otherwise they were inferred from a loop in the stacks
    calls: list[ModuleCall] = field(default_factory=list)
    unseen: Ints | None = None  # by position: bytes that the allocator counts, and that are in no block
    reserved: Ints | None = None  # by position
    split_bytes: int = 0  # at the end: free, but inside segments that are partly in use
    private_bytes: int = 0  # at the end: free, but in the pool of a CUDA graph
    is_expandable: bool = False
    capacity_bytes: int | None = None
    failure: Failure | None = None
    has_baseline: bool = True  # whether it counts what was allocated before it began
    warnings: list[str] = field(default_factory=list)

    @property
    def length(self) -> int:
        """The number of positions, which is also where the blocks that outlive the history die."""
        return len(self.time_us)

    @property
    def step_count(self) -> int:
        return max(len(self.step_starts) - 1, 0)

    def of_sites(self, attribute: str) -> NDArray[Any]:
        """By block: a number or a flag of its site."""
        return np.array([getattr(site, attribute) for site in self.sites], np.int8)[self.blocks.site]

    def live_at(self, position: int) -> Mask:
        return (self.blocks.born <= position) & (self.blocks.died > position)

    def unseen_at(self, position: int) -> int:
        return 0 if self.unseen is None else int(self.unseen[position])

    def live_bytes(self) -> Floats:
        """By position."""
        seen = curve(self.blocks.size, self.blocks.born, self.blocks.died, self.length)
        return seen if self.unseen is None else seen + self.unseen


def curve(size: NDArray[Any], born: Ints, died: Ints, length: int) -> Floats:
    """The live bytes at each position. A double holds every whole number up to 9 PB exactly."""
    change = np.bincount(born, size, length + 1) - np.bincount(died, size, length + 1)
    return np.cumsum(change[:length], dtype=np.float64)


def last_highest(values: Floats) -> int:
    """Of equal peaks the last is taken, since the least of what is live then comes from before the history."""
    return len(values) - 1 - int(values[::-1].argmax())


def next_of(positions: Ints, after: Ints, never: int) -> Ints:
    """For each of `after`, the first of the sorted positions that is later."""
    return np.append(positions, never)[np.searchsorted(positions, after, "right")]
