"""A transfer's time as a latency plus its bytes over a bandwidth, fitted to a group's own collectives."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rankwise.analysis.plan.program import Message
from rankwise.core.collectives import POINT_TO_POINT, bus_factor
from rankwise.traces.vocabulary import gloo_transfer

# Sizes must differ by this factor to tell latency from bandwidth. Otherwise the backend's usual latency is taken.
_LEAST_SPREAD = 4
# These are by lean. Each hop of gloo's has to wake a thread, which on busy cores takes a time slice.
_USUAL_LATENCY_NS = (10_000, 25_000, 75_000)
_USUAL_GLOO_HOP_NS = (100_000, 700_000, 4_000_000)
_MOST_USUAL_LATENCY_SHARE = 0.8  # of the quickest transfer
# In the slow reading, the bus bandwidth falls by this much each time that the group doubles. Gloo's threads poll, and
# lost a third of it from 3 ranks to 6 on two cores.
_LOSS_PER_DOUBLING, _GLOO_LOSS_PER_DOUBLING = 0.05, 0.35


@dataclass(frozen=True)
class Link:
    latency_ns: float
    ns_per_byte: float  # on the bus, so the inverse of the bus bandwidth in GB/s
    group_size: int  # for which those two hold
    is_gloo: bool
    lean: int  # -1, 0 or 1, for the fast, the likely and the slow reading of what is in doubt
    sized: bool = True  # the traces give its sizes. Otherwise all its messages count as of one byte
    fitted_latency: bool = False

    def time_ns(self, message: Message) -> float:
        if message.group_size == 1:
            return 0.0
        doublings = max(math.log2(message.group_size / self.group_size), 0)
        loss = _GLOO_LOSS_PER_DOUBLING if self.is_gloo else _LOSS_PER_DOUBLING
        slowdown = (1 + loss) ** doublings if self.lean > 0 else 1
        moved = bus_bytes(message if self.sized else message._replace(size_bytes=1), self.is_gloo)
        return self.latency_ns * self.latency_growth(message.group_size) + moved * self.ns_per_byte * slowdown

    def latency_growth(self, group_size: int) -> float:
        """Gloo's rings take a hop for each member. NCCL turns to trees, whose depth is the logarithm."""
        ring = (group_size - 1) / (self.group_size - 1)
        tree = math.log2(group_size) / math.log2(self.group_size)
        return (tree, ring, ring)[self.lean + 1] if self.is_gloo else (1, tree, tree**2)[self.lean + 1]


def bus_bytes(message: Message, is_gloo: bool) -> float:
    """What each member sends. Gloo runs a reduce-scatter as an all-reduce."""
    kind = gloo_transfer(message.kind) if is_gloo else message.kind
    return message.size_bytes * bus_factor(kind, message.group_size)


def fit_link(transfers: list[tuple[Message, float]], *, is_gloo: bool, lean: int) -> Link:
    """From one group's messages, each with its time. The line keeps the sum of those times."""
    sized = all(message.size_bytes >= 0 for message, _ in transfers)
    by_bytes: dict[float, list[float]] = defaultdict(list)
    for message, time_ns in transfers:
        by_bytes[bus_bytes(message if sized else message._replace(size_bytes=1), is_gloo)].append(time_ns)
    moved, times_ns = np.array(list(by_bytes)), np.array([fmean(times) for times in by_bytes.values()])
    counts = np.array([len(times) for times in by_bytes.values()])
    first, _ = transfers[0]

    fitted = bool(moved.max() > _LEAST_SPREAD * moved.min() and times_ns.min() > 0)
    if fitted:
        _, intercept = np.polyfit(moved / moved.max(), times_ns, 1, w=np.sqrt(counts) / times_ns)
        latency_ns = float(np.clip(intercept, 0, times_ns.min()))
    else:
        usual_ns = (_USUAL_GLOO_HOP_NS if is_gloo else _USUAL_LATENCY_NS)[lean + 1]
        hops = 1 if first.kind in POINT_TO_POINT or not is_gloo else first.group_size - 1
        latency_ns = min(usual_ns * hops, _MOST_USUAL_LATENCY_SHARE * times_ns.min())
    ns_per_byte = float(counts @ (times_ns - latency_ns) / max(counts @ moved, 1))
    return Link(latency_ns, ns_per_byte, first.group_size, is_gloo, lean, sized=sized, fitted_latency=fitted)
