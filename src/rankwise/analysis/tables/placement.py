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
        compared = study.compared
        # In `Job.node_trace`, the traces count from 1.
        self._trace_number = {recording.path: position + 1 for position, recording in enumerate(compared)}
        offsets = np.concatenate([matching.clocks.offset for matching in study.matchings]).tolist()
        # Each trace's time 0, on the job's clock.
        self._epochs = {recording.path: recording.epoch_ns for window in study.recordings for recording in window}
        for recording, offset in zip(compared, offsets, strict=True):
            self._epochs[recording.path] -= offset
        self._origin = min(self._epochs.values())
        self._parts_by_node = np.argsort(self._job.parts.node, kind="stable")
        self._part_nodes = self._job.parts.node[self._parts_by_node]
        # The two zeros are for the origin and for the nodes that join ranks, which are in no file.
        from_file = [0, *(self.shift_ns(recording) - recording.summary.origin_ns for recording in compared), 0]
        self._shift_by_trace = self._job.node_to_file_ns + np.array(from_file)

    def shift_ns(self, recording: Recording) -> int:
        return self._epochs[recording.path] - self._origin

    def part_times(self, times: Ints) -> Ints:
        """By part: a time within its window, as the time since the job's first event."""
        return times + self._shift_by_trace[self._job.node_trace[self._job.parts.node]]

    def place(self, recording: Recording, trace: Trace) -> Placed:
        if recording.path not in self._trace_number:  # it was set aside
            none = np.zeros(0, np.int64)
            return Placed(self.shift_ns(recording), rows=none, parts=none)
        first_node = self._job.first_nodes[self._trace_number[recording.path]]
        node = recording.summary.parts.node + first_node
        # A batch's parts have one node, so the trace's n-th part at a node is the job's n-th part there.
        position = np.searchsorted(self._part_nodes, node) + ordinals(node)
        found = position < np.searchsorted(self._part_nodes, node, "right")
        return Placed(self.shift_ns(recording), rows=trace.parts.row[found], parts=self._parts_by_node[position[found]])
