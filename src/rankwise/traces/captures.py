"""Finds where a trace shows a CUDA or HIP graph being captured.

While a stream is captured, a launch runs nothing and becomes a node of the graph. So a capture's launches, with the
operators above them, are all that can say what a replayed graph's kernels are for.
"""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Ints, Mask, firsts
from rankwise.traces.columns import LAUNCH_ROLES, Events, Role

CAPTURE_BEGIN = "StreamBeginCapture"
_CAPTURE_END = "StreamEndCapture"


class Capture(NamedTuple):
    begin: int  # the row of the call that began it
    launches: Ints  # the rows of those that became its kernels, copies and fills
    has_branches: bool  # a second stream joined it, so its nodes need not run in this order


def find_captures(events: Events) -> list[Capture]:
    if not any(CAPTURE_BEGIN in name for name in events.names):
        return []
    begins, ends = np.flatnonzero(_calls(events, CAPTURE_BEGIN)), np.flatnonzero(_calls(events, _CAPTURE_END))
    waits = np.flatnonzero(_calls(events, "StreamWaitEvent"))
    is_node = events.has_role(*LAUNCH_ROLES) & ~_calls(events, "HostFunc")
    is_node[events.launch[events.launch >= 0]] = False  # other threads may launch real work meanwhile
    nodes = np.flatnonzero(is_node)
    # The runtime's call and the driver's call inside it are one launch.
    nodes = nodes[(firsts(events.correlation[nodes]) > 0) | (events.correlation[nodes] < 0)]

    captures = []
    latest_begins, first_ends = np.unique(np.searchsorted(begins, ends) - 1, return_index=True)
    for position, end in zip(latest_begins.tolist(), ends[first_ends].tolist(), strict=True):
        if position < 0:  # it began before the recording
            continue
        begin = int(begins[position])
        first_node, last_node = np.searchsorted(nodes, [begin, end])
        first_wait, last_wait = np.searchsorted(waits, [begin, end])
        if last_node > first_node:
            captures.append(Capture(begin, nodes[first_node:last_node], has_branches=bool(last_wait > first_wait)))
    return captures


def _calls(events: Events, word: str) -> Mask:
    has_word = np.array([word in name for name in events.names], bool).take(events.name)
    return has_word & events.has_role(Role.RUNTIME, Role.SYNC, *LAUNCH_ROLES)
