"""Stretches of a program, which can be cut out, stretched, divided and put one after another."""

from dataclasses import dataclass, replace

import numpy as np

from rankwise.analysis.plan.program import Call, Gradients
from rankwise.core.arrays import Floats


@dataclass(frozen=True, eq=False)
class Segment:
    """Its positions count from its start. It holds no sends or recvs, since those follow from the schedule."""

    length: Floats
    calls: tuple[Call, ...]
    gradients: Gradients

    @property
    def reductions(self) -> list[Call]:
        return [call for call in self.calls if call.carries_gradients]

    def finishing_its_reductions(self) -> "Segment":
        """It does not end before they have."""

        def finished(call: Call) -> Call:
            needed = self.length if call.needed_by_update else np.minimum(call.needed, self.length)
            return call._replace(needed=needed, needed_by_update=False)

        return replace(self, calls=tuple(finished(call) if call.carries_gradients else call for call in self.calls))

    def followed_by(self, other: "Segment") -> "Segment":
        return Segment(
            length=self.length + other.length,
            calls=(*self.calls, *(call.moved(self.length) for call in other.calls)),
            gradients=Gradients(
                np.concatenate([self.gradients.size_bytes, other.gradients.size_bytes]),
                np.concatenate([self.gradients.ready, other.gradients.ready + self.length]),
            ),
        )

    def divided(self, share: float) -> tuple["Segment", "Segment"]:
        """Into that share of it, and the rest."""
        middle = self.length * share
        is_early = self.gradients.ready.mean((1, 2)) <= middle.mean()
        size_bytes, ready = self.gradients
        early_calls = sum(call.issued.mean() <= middle.mean() for call in self.calls)
        return (
            Segment(middle, self.calls[:early_calls], Gradients(size_bytes[is_early], ready[is_early])),
            Segment(
                self.length - middle,
                tuple(call.moved(-middle) for call in self.calls[early_calls:]),
                Gradients(size_bytes[~is_early], ready[~is_early] - middle),
            ),
        )

    def scaled(self, time_by: float, weights_by: float) -> "Segment":
        """With that many times the work, and that many times the weights and gradients to exchange."""

        def scaled_call(call: Call) -> Call:
            size_bytes = call.message.size_bytes * (weights_by if call.joins_replicas else 1)
            return call._replace(
                message=call.message._replace(size_bytes=size_bytes),
                issued=call.issued * time_by,
                needed=call.needed if call.needed_by_update else call.needed * time_by,
            )

        gradients = Gradients(self.gradients.size_bytes * weights_by, self.gradients.ready * time_by)
        return Segment(self.length * time_by, tuple(map(scaled_call, self.calls)), gradients)
