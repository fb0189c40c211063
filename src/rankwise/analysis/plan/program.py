"""A job as one program for each pipeline stage: how long it works, and where it issues and needs each collective.

A position is the time that a rank has worked since its step began, without its waits for these collectives. Positions
and times are nanoseconds, in arrays by step and replica.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats
from rankwise.core.collectives import POINT_TO_POINT, Kind
from rankwise.core.errors import RankwiseError

JUST_AFTER = 1.0  # added to a position, orders two things that happen at the same one


class UnsupportedError(RankwiseError):
    """The traces cannot support a prediction. The message says what to record or measure."""


class Message(NamedTuple):
    """What a collective's transfer time depends on."""

    group: int  # the job's group, on the first replica
    kind: Kind
    size_bytes: float  # NaN where unknown
    group_size: int


class Call(NamedTuple):
    """One stage's part in a collective."""

    message: Message
    recorded: Message  # the one that `transfer` is the time of, until a plan's last edit
    issued: Floats
    needed: Floats  # where the rank cannot go on without it. A send is needed only if it was waited for
    lead: Floats  # from when it may begin until it does
    transfer: Floats
    joins_replicas: bool = False
    carries_gradients: bool = False
    waited_for: bool = False  # the recording shows where it is needed. Otherwise that is by rule
    follows_previous: bool = False  # it begins only once the call before it, in another group, has ended
    route: tuple[int, int] | None = None  # of a send or a recv: the sending stage and the receiving one
    tag: object = None  # pairs a send with its recv, where their order does not
    needed_by_update: bool = False  # while cut into passes: `needed` counts from the end of the last pass

    @property
    def is_exchange(self) -> bool:
        return self.message.kind in POINT_TO_POINT

    def moved(self, by: Floats | float) -> "Call":
        return self._replace(issued=self.issued + by, needed=self.needed if self.needed_by_update else self.needed + by)


class Gradients(NamedTuple):
    size_bytes: Floats  # by gradient, in the order in which they become ready
    ready: Floats  # by gradient, step and replica


@dataclass(frozen=True, eq=False)
class Program:
    length: Floats
    calls: tuple[Call, ...]  # in the order in which they are issued
    update: Floats  # how much of the length comes after the last backward pass


class Landmarks(NamedTuple):
    """Where a recorded program's backward work lies."""

    starts: Floats  # of its runs of backward work, by run, step and replica. Padded with NaN
    ends: Floats
    gradients: Gradients

    @property
    def last_end(self) -> Floats:
        return np.asarray(np.fmax.reduce(self.ends, initial=0))
