"""Puts a trace's own events on the job's clock, and ties them to the job's collectives."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.window import Recording
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, ordinals
from rankwise.traces.columns import Trace


class Placed(NamedTuple):
    shift_ns: int  # added to the trace's times, gives the time since the job's first event
    rows: Ints  # its events that are parts of the job's collectives; a batch's comes once for each send and recv
    parts: Ints  # by those rows


class Placement:
    def __init__(self, study: Study) -> None:
        self._job = study.job
        compared = [recording for window in study.windows for recording in window.recordings]
        self._trace = {recording.path: position + 1 for position, recording in enumerate(compared)}
        offsets = np.concatenate([matching.clocks.offset for matching in study.matchings]).tolist()
        self._epochs = {recording.path: recording.epoch_ns for window in study.recordings for recording in window}
        for recording, offset in zip(compared, offsets, strict=True):
            self._epochs[recording.path] -= offset
        self._origin = min(self._epochs.values())
        self._by_node = np.argsort(self._job.parts.node, kind="stable")
        self._nodes = self._job.parts.node[self._by_node]
        moved = [0, *(self.shift_ns(each) - each.summary.origin_ns for each in compared), 0]
        self._to_shared = self._job.node_to_file_ns + np.array(moved)

    def shift_ns(self, recording: Recording) -> int:
        return self._epochs[recording.path] - self._origin

    def share_times(self, times: Ints) -> Ints:
        """By share: a time within its window, as the time since the job's first event."""
        return times + self._to_shared[self._job.node_trace[self._job.parts.node]]

    def place(self, recording: Recording, trace: Trace) -> Placed:
        if recording.path not in self._trace:
            return Placed(self.shift_ns(recording), *np.zeros((2, 0), np.int64))
        node = recording.summary.parts.node + np.searchsorted(self._job.node_trace, self._trace[recording.path])
        position = np.searchsorted(self._nodes, node) + ordinals(node)
        found = position < np.searchsorted(self._nodes, node, "right")
        return Placed(self.shift_ns(recording), trace.parts.row[found], self._by_node[position[found]])
