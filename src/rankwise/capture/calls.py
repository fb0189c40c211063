"""A process group, a kind of call on it, and one call with its id."""

import json
from collections import deque
from hashlib import blake2b
from typing import Any

from rankwise.core.collectives import POINT_TO_POINT, Kind
from rankwise.formats.log_writer import CALLED, call_prefix, line


class Group:
    """Counts a group's calls. Every member makes the same collectives in the same order, so all count alike."""

    def __init__(self, name: str, description: str, ranks: list[int], own_rank: int, session: int) -> None:
        self.name, self.description, self.ranks, self.own_rank = name, description, ranks, own_rank
        self.key = blake2b(json.dumps([session, name, ranks]).encode(), digest_size=16).hexdigest()
        self.issued = 0
        self.forms: dict[tuple[Any, ...], Form] = {}
        self.last_end_ns = 0
        self._messages: dict[tuple[int, int, int], int] = {}
        self._unsettled: dict[int, deque[Call]] = {}  # by tag

    def line(self) -> str:
        return line("group", name=self.name, description=self.description, ranks=self.ranks)

    def number_message(self, call: "Call") -> None:
        """A send and its recv have the same place among the messages from one rank to another with one tag.

        A recv from any source has no place until it ends, and neither have the recvs behind it.
        """
        form = call.form
        if form.kind is Kind.RECV and (call.peer is None or form.tag in self._unsettled):
            self._unsettled.setdefault(form.tag, deque()).append(call)
        else:
            self._number(call)

    def settle(self, tag: int) -> None:
        queue = self._unsettled.get(tag, deque())
        while queue and (queue[0].peer is not None or queue[0].end_ns):
            self._number(queue.popleft())
        if not queue:
            self._unsettled.pop(tag, None)

    def _number(self, call: "Call") -> None:
        if call.peer is not None:
            key = (*call.ends, call.form.tag)
            call.seq = self._messages[key] = self._messages.get(key, 0) + 1


class Form:
    """What like calls share, worked out once."""

    def __init__(
        self,
        group: Group,
        kind: Kind,
        size_bytes: int,
        dtype: str | None,
        peer: int | None,
        tag: int,
        is_async: bool,
        device: Any,
        transfers: int,
    ) -> None:
        self.group, self.kind, self.size_bytes, self.peer, self.tag = group, kind, size_bytes, peer, tag
        self.is_async, self.is_message = is_async, kind in POINT_TO_POINT
        self.device = device  # None where the host's clock times it
        self.transfers = transfers  # how many events gloo shows for one call
        self.has_future = is_async and not self.is_message
        self.series: Any = None
        clock = "host" if device is None else "device"
        self.prefix = call_prefix(
            kind=kind,
            group=group.name,
            size_bytes=size_bytes,
            dtype=dtype,
            peer=peer,
            tag=tag or None,
            clock=clock,
            is_async=is_async,
        )
        self.prefix_bytes = self.prefix.encode()


class Call:
    __slots__ = ("end_ns", "error", "form", "number", "peer", "seq", "start_ns", "state", "step", "thread")

    def __init__(self, form: Form, number: int, step: int, start_ns: int) -> None:
        self.form, self.number, self.step, self.start_ns, self.peer = form, number, step, start_ns, form.peer
        self.seq = self.end_ns = self.thread = 0
        self.state = CALLED
        self.error: str | None = None

    @property
    def ends(self) -> tuple[int, int]:
        """The sender and the receiver."""
        own, peer = self.form.group.own_rank, -1 if self.peer is None else self.peer
        return (own, peer) if self.form.kind is Kind.SEND else (peer, own)

    @property
    def comms_id(self) -> str | None:
        form = self.form
        if not self.seq:
            return None
        text = f"{form.group.key} {self.seq}" + (f" {self.ends} {form.tag}" if form.is_message else "")
        return blake2b(text.encode(), digest_size=8).hexdigest()
