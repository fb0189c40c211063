"""A process group, a kind of call on it, and one call with its id."""

import json
from collections import deque
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

from rankwise.capture import sites
from rankwise.core.collectives import POINT_TO_POINT, Kind
from rankwise.records.log_writer import CALLED, Clock, call_prefix, line


class GroupCounter:
    """Counts a group's calls. Every member makes the same collectives in the same order, so all count alike."""

    def __init__(self, name: str, description: str, ranks: list[int], own_rank: int, session: int) -> None:
        self.name, self.description, self.ranks, self.own_rank = name, description, ranks, own_rank
        self.key = blake2b(json.dumps([session, name, ranks]).encode(), digest_size=16).hexdigest()
        self.issued = 0
        self.forms: dict[tuple[Any, ...], Form] = {}
        self.can_be_timed = True  # on its device; false once that has failed
        self.shares_one_stream = False  # its sends and recvs queue behind its collectives
        self._messages: dict[int, int] = {}  # by channel
        self._unsettled: dict[int, deque[Call]] = {}  # by tag

    def line(self) -> str:
        return line("group", name=self.name, description=self.description, ranks=self.ranks)

    def number_message(self, call: "Call") -> None:
        """A send and its recv have the same place among the messages from one rank to another with one tag.

        A recv from any source has no place until it ends, and neither have the recvs behind it.
        """
        form = call.form
        if form.kind is Kind.RECV and (form.peer is None or form.tag in self._unsettled):
            self._unsettled.setdefault(form.tag, deque()).append(call)
        else:
            self._number(call)

    def settle(self, tag: int) -> list["Call"]:
        """The recvs that now have their place, and have ended."""
        queue, settled = self._unsettled.get(tag, deque()), []
        while queue and (queue[0].form.peer is not None or queue[0].end_ns):
            self._number(call := queue.popleft())
            settled += [call] if call.end_ns else []
        if not queue:
            self._unsettled.pop(tag, None)
        return settled

    def _number(self, call: "Call") -> None:
        if (form := call.form).peer is not None:
            call.seq = self._messages[form.id_base] = self._messages.get(form.id_base, 0) + 1


@dataclass(eq=False)
class Form:
    """What like calls share, worked out once."""

    group: GroupCounter
    kind: Kind
    size_bytes: int
    dtype: str | None
    peer: int | None
    tag: int
    is_async: bool
    device: Any  # None where the host carries it out
    transfers: int = 1  # how many events gloo shows for one call
    ends_at_wait: bool = False  # it runs in the background, and nothing tells of its end before the wait for it does
    even: bool = False  # an all-to-all of equal parts
    reduction: str | None = None  # an all-reduce's, while a profiler runs
    error: str | None = None
    clock: str = Clock.HOST
    site: int | None = None  # the number of the place in the code, for small collectives

    def __post_init__(self) -> None:
        self.is_message = self.kind in POINT_TO_POINT
        ends = (self.group.own_rank, self.peer) if self.kind is Kind.SEND else (self.peer, self.group.own_rank)
        channel = f"{self.group.key} {ends} {self.tag}" if self.is_message else self.group.key
        self.id_base = int.from_bytes(blake2b(channel.encode(), digest_size=8).digest(), "big")
        self.prefix = call_prefix(
            kind=self.kind,
            group=self.group.name,
            size_bytes=self.size_bytes,
            dtype=self.dtype,
            peer=self.peer,
            tag=self.tag or None,
            clock=self.clock,
            is_async=self.is_async,
            ends_at_wait=self.ends_at_wait or None,
            even=self.even or None,
            site=self.site,
            error=self.error,
        )
        self.prefix_bytes = self.prefix.encode()
        self.is_small = self.size_bytes <= sites.MOST_BYTES and not self.is_message
        self._variants: dict[str | int | None, Form] = {}

    def from_site(self, site: int | None) -> "Form":
        return self._variants.get(site) or self._variants.setdefault(site, replace(self, site=site))

    def with_clock(self, clock: str) -> "Form":
        """For a call of which less is known than was hoped."""
        return self._variants.get(clock) or self._variants.setdefault(clock, replace(self, clock=clock))


class Call:
    __slots__ = ("end_ns", "form", "number", "seq", "start_ns", "state", "step", "thread")

    def __init__(self, form: Form, number: int, step: int, start_ns: int) -> None:
        self.form = form
        self.number = number
        self.step = step
        self.start_ns = start_ns
        self.seq = self.end_ns = self.thread = 0
        self.state = CALLED


def comms_id(form: Form, seq: int) -> str:
    """A hash of the channel, stepped along by an odd number, so that no two calls of one channel can collide."""
    return f"{form.id_base + seq * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF:016x}"
