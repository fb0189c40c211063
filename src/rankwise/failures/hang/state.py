"""What is known of one rank at the end, whichever kind of file it came from."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from rankwise.core.collectives import POINT_TO_POINT, Kind, Members

# Records are written four times a second, so in a healthy job the ranks' last ones differ by less than this.
STALL_NS = 10**9
_LOST_PEER = re.compile(
    r"Dist(?:Store|Network)Error|Connection (?:closed|reset) by peer|Broken pipe|Timed out (?:waiting|after)|"
    r"Socket Timeout|wait timeout|remote process exited"
)


class GroupId(NamedTuple):
    name: str
    members: Members  # empty until they have been inferred, where the dump does not list them


class CallStatus(Enum):
    FINISHED = auto()
    OPEN = auto()
    FAILED = auto()
    ENDED = auto()  # it is not known to have finished, as in gloo's flight recorder, or with no device times


class Signature(NamedTuple):
    """What every member must agree on. None where they need not, or where it is not known."""

    kind: Kind
    dtype: str | None
    size_bytes: int | None
    root: int | None


@dataclass(frozen=True, slots=True)
class RecordedCall:
    group: GroupId
    seq: int  # a message's is 0 where it does not tie the send to the recv
    signature: Signature
    status: CallStatus
    start_ns: int
    peer: int | None = None
    tag: int = 0
    blocks: bool = True  # false for a message that the rank may have posted and left
    started: bool | None = None  # whether its kernel began, where that was watched
    counter: int | None = None  # the rank's own number for the group
    end_ns: int = 0  # where it is known
    stack: tuple[str, ...] = ()

    @property
    def is_message(self) -> bool:
        return self.signature.kind in POINT_TO_POINT


@dataclass(frozen=True)
class RankState:
    rank: int
    calls: list[RecordedCall]  # the latest, in the order they were made
    issued: dict[GroupId, int]  # the `seq` of each group's last collective
    labels: dict[GroupId, str]
    backend: str = ""
    is_on_device: bool = False  # whether a device carries out its collectives
    world_size: int = 0
    # A flight recorder's counts, by the rank's own number for a group, and which group has which where that is clear.
    # They count messages too.
    counters: dict[int, int] = field(default_factory=dict)
    counter_of: dict[GroupId, int] = field(default_factory=dict)
    # Only rankwise's own records have the rest.
    host: str | None = None
    started_ns: int = 0
    seen_ns: int | None = None  # its last sign of life, on the calls' clock
    idle_ns: int = 0  # for how long it had got nowhere by then
    exited: bool = False
    error: str | None = None
    stack: tuple[str, ...] = ()
    stacks: tuple[tuple[int, tuple[str, ...]], ...] = ()  # the latest that it had while idle, with their times
    sees_ends: bool = True  # false where calls on a device are known only as the host launched them
    sees_collectives: bool = True  # false where there is only a heartbeat
    is_starting: bool = False  # it has no process group yet
    too_late_ns: int | None = None  # how long after the first timeout it made its next call

    @property
    def was_interrupted(self) -> bool:
        return "KeyboardInterrupt" in (self.error or "")

    @property
    def lost_a_peer(self) -> bool:
        """Whether its error only follows from another rank's absence."""
        return bool(_LOST_PEER.search(self.error or ""))

    @cached_property
    def _went_on_ns(self) -> int:
        return max((call.start_ns for call in self.calls if call.status is CallStatus.FINISHED), default=0)

    def was_stopped_by(self, call: RecordedCall) -> bool:
        """If a later call finished, the job caught the error."""
        return call.status is CallStatus.FAILED and call.start_ns >= self._went_on_ns
