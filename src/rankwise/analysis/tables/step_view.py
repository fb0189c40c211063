"""Where a step lies on the job's clock and in each rank's trace, and the collectives that run during it."""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.job.window import Recording
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import Evidence
from rankwise.analysis.study import Study
from rankwise.analysis.tables.lanes import COMM_LANE, Spans
from rankwise.core.arrays import Ints, Mask, groups, stacked


class StepExtent(NamedTuple):
    """From the first of a step's work on any rank to the last. Work of its neighbours may run then too."""

    step: int
    begin: int
    end: int
    trace_by_row: Ints  # as in `Job.node_trace`; 0 for a rank that did not record the step


def locate(job: Job, evidence: Evidence) -> tuple[int, int] | None:
    """The step that holds a piece of evidence, and its time on the job's clock."""
    nodes = np.flatnonzero((job.node_row == job.ranks.index(evidence.rank)) & (job.nodes.step >= 0))
    nodes = nodes[job.steps.number[job.nodes.step[nodes]] == (evidence.step or 0)]
    if not len(nodes):
        return None
    time = round(evidence.time_us * 1000) - job.node_to_file_ns[job.node_trace[nodes]]
    nearest = np.abs(time - job.nodes.end[nodes]).argmin()
    return int(job.nodes.step[nodes[nearest]]), int(time[nearest])


def step_extent(job: Job, step: int) -> StepExtent | None:
    nodes = np.flatnonzero((job.nodes.step == step) & (job.node_row >= 0))
    if not len(nodes):
        return None
    trace_by_row = np.zeros(len(job.ranks), np.int64)
    trace_by_row[job.node_row[nodes]] = job.node_trace[nodes]
    first_work = int((job.nodes.end[nodes] - job.work[nodes]).min())
    begin = min(first_work, int(job.steps.rank_begins[job.steps.present[:, step], step].min(initial=first_work)))
    return StepExtent(step, begin, max(int(job.nodes.end[nodes].max()), begin + 1), trace_by_row)


class JobTraces:
    """Ties the job's nodes and times to those of its traces, which count from 1."""

    def __init__(self, study: Study) -> None:
        self._job = study.job
        self._recordings = study.compared
        self._is_critical = np.zeros(len(study.job.work), bool)
        self._is_critical[study.replay.critical_edges.target] = True
        self._parts_by_trace = dict(groups(study.job.node_trace[study.job.parts.node]))

    def recording(self, trace: int) -> Recording:
        return self._recordings[trace - 1]

    def interval(self, trace: int, extent: StepExtent) -> tuple[int, int]:
        shift = int(self._job.node_to_file_ns[trace]) - self.recording(trace).summary.origin_ns
        return extent.begin + shift, extent.end + shift

    def critical_nodes(self, trace: int) -> Mask:
        return self._is_critical[self._job.first_nodes[trace] : self._job.first_nodes[trace + 1]]

    def collectives(self, trace: int, extent: StepExtent) -> Spans:
        """Each part's wait, and its transfer. Their names are positions among the kinds of collective."""
        parts = self._job.parts
        shown = self._parts_by_trace.get(trace, np.zeros(0, np.int64))
        waits = Spans(
            lane=np.full(len(shown), COMM_LANE),
            start=parts.start[shown],
            end=parts.end[shown] - parts.transfer[shown],
            kind=np.full(len(shown), Cost.WAIT, np.int64),
            name=parts.kind[shown].astype(np.int64),
            critical=np.zeros(len(shown), np.int64),
            events=np.ones(len(shown), np.int64),
        )
        transfers = waits._replace(
            start=waits.end,
            end=parts.end[shown],
            kind=np.full(len(shown), Cost.COMMUNICATION, np.int64),
            critical=self._is_critical[parts.node[shown]].astype(np.int64),
        )
        return stacked([waits, transfers]).between(extent.begin, extent.end)
