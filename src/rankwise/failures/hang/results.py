"""What `rankwise.hang` returns. `--json` prints these same fields under the same names."""

from dataclasses import dataclass
from enum import StrEnum

from rankwise.core.confidence import Confidence
from rankwise.core.stacks import StackGroup

SCHEMA = 1


class Reason(StrEnum):
    NEVER_ARRIVED = "never_arrived"
    STOPPED_COMPLETING = "stopped_completing"
    WRONG_ORDER = "wrong_order"
    KIND_MISMATCH = "kind_mismatch"
    SIZE_MISMATCH = "size_mismatch"
    DTYPE_MISMATCH = "dtype_mismatch"
    ROOT_MISMATCH = "root_mismatch"
    SITE_MISMATCH = "site_mismatch"
    EXTRA_CALL = "extra_call"
    STUCK_OUTSIDE = "stuck_outside"
    NO_DUMP = "no_dump"
    CRASHED = "crashed"


@dataclass(frozen=True)
class StuckCollective:
    kind: str
    group: str
    label: str | None  # the job's own word for the group
    ranks: tuple[int, ...]  # the group, or a message's sender and receiver
    seq: int | None  # its place among the group's collectives, or among those two ranks' messages
    size_bytes: int | None
    dtype: str | None


@dataclass(frozen=True)
class HangCause:
    ranks: tuple[int, ...]
    reason: Reason
    collective: StuckCollective | None
    confidence: Confidence
    summary: str
    advice: str
    stack: tuple[str, ...]  # of the first of the ranks, innermost first


@dataclass(frozen=True)
class Waiting:
    """Ranks whose earliest unfinished call is the same."""

    ranks: tuple[int, ...]
    collective: StuckCollective
    waiting_for: tuple[int, ...]


@dataclass(frozen=True)
class Hang:
    schema: int
    verdict: str
    culprits: tuple[int, ...]
    causes: tuple[HangCause, ...]
    waiting: tuple[Waiting, ...]
    world_size: int
    missing_ranks: tuple[int, ...]  # with no usable file
    source: str  # "flight_recorder", "collectives" or "heartbeats"
    warnings: tuple[str, ...]
    stacks: tuple[StackGroup, ...] = ()  # where the ranks of a stuck job are. A flight recorder does not tell
