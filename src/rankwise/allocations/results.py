"""What `rankwise.memory` returns. The fields are the keys of `--json`."""

from dataclasses import dataclass, field
from enum import StrEnum

from rankwise.core.confidence import Confidence
from rankwise.records.memory_notes import Category

SCHEMA = 1


class FindingKind(StrEnum):
    OUT_OF_MEMORY = "out_of_memory"
    LEAK = "leak"
    FRAGMENTATION = "fragmentation"
    UNEVEN_MEMORY = "uneven_memory"


class Cause(StrEnum):
    """Why a request failed."""

    LIVE_TENSORS = "live_tensors"
    FRAGMENTATION = "fragmentation"
    LEAK = "leak"
    OUTSIDE_ALLOCATOR = "outside_allocator"
    OVERSIZED_REQUEST = "oversized_request"  # it would not fit on an empty device
    LIMIT = "limit"  # the process may use only a part of the device


@dataclass(frozen=True)
class Share:
    """The part of a peak that one module or source line holds. A module's includes those inside it."""

    name: str
    size_bytes: int
    category: Category  # of the most of it


@dataclass(frozen=True)
class RankMemory:
    """One rank's peak, on the device where it ran out, or else on its fullest."""

    rank: int
    device: str
    source: str  # "snapshot", "trace" or "steps"
    file: str
    peak_bytes: int
    reserved_bytes: int | None = None  # the most that the allocator held
    capacity_bytes: int | None = None
    steps: int = 0
    peak_step: int | None = None  # None also where several steps reach it
    peak_phase: str | None = None
    peak_time_us: float | None = None  # after the history's start
    peak_line: str | None = None  # which made the allocation that reached the peak
    before_history_bytes: int = 0  # of the peak
    lower_bound: bool = False  # the file leaves out what was allocated before it began
    unattributed_bytes: int = 0
    by_category: dict[Category, int] = field(default_factory=dict)
    by_module: tuple[Share, ...] = ()
    by_line: tuple[Share, ...] = ()
    device_peaks_bytes: dict[str, int] = field(default_factory=dict)  # of each device that the rank uses


@dataclass(frozen=True)
class MemoryFinding:
    """Its figures are those of the first of its ranks that is worst. Those of other kinds of finding are None."""

    kind: FindingKind
    ranks: tuple[int, ...]
    summary: str
    advice: str
    confidence: Confidence
    size_bytes: int  # what was asked for, has leaked, is wasted, or is more than the other ranks hold
    device: str
    line: str | None = None
    evidence: tuple[str, ...] = ()
    cause: Cause | None = None
    requested_bytes: int | None = None
    free_bytes: int | None = None
    live_bytes: int | None = None
    reserved_bytes: int | None = None
    bytes_per_step: int | None = None
    steps_left: int | None = None


@dataclass(frozen=True)
class Fix:
    """The job's highest peak after a change, from a replay of its allocations."""

    kind: str  # checkpoint, micro_batch, accumulation, shard_optimizer, linear_cross_entropy, expandable_segments, ...
    summary: str
    predicted_peak_bytes: int
    saved_bytes: int
    advice: str
    upper_bound: bool = False  # it may save less
    peak_phase: str | None = None  # where the peak then falls


@dataclass(frozen=True)
class LargestBatch:
    summary: str
    factor: float  # times the recorded micro-batch
    size: int | None  # where the recorded one was given
    upper_bound: bool


@dataclass(frozen=True)
class Change:
    name: str
    before_bytes: int
    after_bytes: int


@dataclass(frozen=True)
class Comparison:
    """Of each run's fullest rank, with the largest change first."""

    summary: str
    before_peak_bytes: int
    after_peak_bytes: int
    by_rank: tuple[Change, ...]
    by_category: tuple[Change, ...]
    by_module: tuple[Change, ...]
    by_line: tuple[Change, ...]


@dataclass(frozen=True)
class MemoryData:
    schema: int
    verdict: str
    conclusive: bool  # false where the files could not have shown a leak, and show nothing else
    peak_bytes: int
    ranks: tuple[RankMemory, ...]
    findings: tuple[MemoryFinding, ...]
    fixes: tuple[Fix, ...]
    largest_micro_batch: LargestBatch | None
    comparison: Comparison | None
    warnings: tuple[str, ...]
