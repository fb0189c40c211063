"""Gathers what the ranks' summaries say of a server's steps."""

from dataclasses import dataclass

import numpy as np

from rankwise.analysis.findings.confidence import why_not_comparable
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.serving import COMMUNICATION, Component, NodeTimes
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, groups, median, stacked, sum_by


@dataclass(frozen=True)
class ServingSteps:
    """Each array is by the job's step."""

    length_ns: Floats
    requests: Ints  # the most on any rank; 0 where the annotations do not say
    tokens: Floats  # on the average rank; 0 where they do not say
    in_graphs: Floats  # the share of the device's operations that graphs launched
    group_size: Floats  # of its median collective; 0 with none
    compares_ranks: bool  # whether the traces can show a late rank at all
    times_ns: Floats | None  # by step and component, on the average rank
    by_node: NodeTimes | None  # with the job's nodes, and without the waiting in collectives


def gather(study: Study) -> ServingSteps:
    job = study.job
    count, ranks_present = len(job.steps.number), np.maximum(job.steps.present.sum(0), 1)
    requests, tokens = np.zeros(count, np.int64), np.zeros(count)
    times_ns = np.zeros((count, len(Component)))
    node_tables = []
    recordings = study.compared
    first_nodes = job.first_nodes[1 : len(recordings) + 1]
    for recording, first_node in zip(recordings, first_nodes.tolist(), strict=True):
        summary, steps = recording.summary, study.positions(recording)
        requests[steps] = np.maximum(requests[steps], [batch.requests for batch in summary.steps.batches] or 0)
        tokens[steps] += [batch.tokens for batch in summary.steps.batches] or 0
        if summary.serving:
            nodes = summary.serving.by_node._replace(node=summary.serving.by_node.node + first_node)
            own_step = summary.graph.nodes.unpacked().step[summary.serving.by_node.node]
            without_waits = nodes._replace(time=np.minimum(nodes.time, job.work[nodes.node]))
            times_ns[steps] += _with_waits_apart(summary.serving.by_step, own_step, nodes, without_waits.time)
            node_tables.append(without_waits)
    length_ns = study.step_sets[0].all_lengths_ns
    times_ns /= ranks_present[:, None]
    # The job's step runs from its last rank's start to its last rank's end. For the others, the difference is waiting.
    if len(job.ranks) > 1:
        waiting_ns = times_ns[:, Component.WAITING] + length_ns - times_ns.sum(1)
        times_ns[:, Component.WAITING] = np.maximum(waiting_ns, 0)
    has_times = len(node_tables) == len(recordings)
    return ServingSteps(
        length_ns=length_ns,
        requests=requests,
        tokens=tokens / ranks_present,
        in_graphs=job.steps.in_graphs.sum(0) / np.maximum(job.steps.device_ops.sum(0), 1),
        group_size=_group_sizes(job),
        compares_ranks=not why_not_comparable(study),
        times_ns=times_ns if has_times else None,
        by_node=stacked(node_tables) if has_times else None,
    )


def _group_sizes(job: Job) -> Floats:
    sizes = np.zeros(len(job.steps.number))
    for step, collectives in groups(job.collectives.step):
        if step >= 0:
            sizes[step] = median(job.collectives.group_size[collectives])
    return sizes


def _with_waits_apart(times_ns: Floats, step: Ints, nodes: NodeTimes, transfer_ns: Floats) -> Floats:
    """One rank's times, with its collectives' split between transfer and waiting as matching found it."""
    times_ns = times_ns.copy()
    for component in COMMUNICATION:
        chosen = (nodes.component == component) & (step >= 0)
        whole = sum_by(step[chosen], nodes.time[chosen], len(times_ns))
        waited = whole - sum_by(step[chosen], transfer_ns[chosen], len(times_ns))
        waiting_ns = times_ns[:, component] * waited / np.maximum(whole, 1)
        times_ns[:, component] -= waiting_ns
        times_ns[:, Component.WAITING] += waiting_ns
    return times_ns
