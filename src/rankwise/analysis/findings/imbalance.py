"""Measures what imbalance costs in all, and how much of that the findings explain.

The measure is a replay in which like work takes like time everywhere. It is reached in three stages, and what each
takes off the step is one part of the whole:

1. The faults that were found are fixed. That part is explained.
2. Whatever still stands out from its peers is levelled, whatever it is spent on. That part is unexplained.
3. The rest is levelled too, between each collective and the next. That part is jitter, as far as jitter can go.

So a fault that no detector knows still shows, and a job is never called healthy only because nothing fired.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.ledger import Ledger, Peers
from rankwise.analysis.findings.outliers import HICCUP_NS, on_one_level, persistent, spikes
from rankwise.analysis.findings.remainder import Remainder
from rankwise.analysis.findings.worth import Worth, combined_gain_ns, upheld
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.results import Cause, Imbalance
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    add_by,
    gathered,
    max_by,
    positions_of,
    quantile_by,
    row_numbers,
    sum_by,
)
from rankwise.core.collectives import Kind
from rankwise.core.long_arrays import blocks
from rankwise.core.statistics import MAD_TO_DEVIATION


class _Limits(NamedTuple):
    """As shares of the step."""

    one_delay: float  # the longest that is jitter, however steady the job is otherwise
    lasting_delay: float  # the same, for a delay in every step
    all_jitter: float


# Simulated GPUs whose kernels vary by 10% lose up to 12% of a step. Healthy gloo ranks on a virtual machine lost
# up to a quarter, since a core's speed wanders by a third and stays there for seconds.
_ON_A_DEVICE = _Limits(one_delay=0.08, lasting_delay=0.01, all_jitter=0.15)
_ON_A_CPU = _Limits(one_delay=0.45, lasting_delay=0.35, all_jitter=0.35)
# A rank's time at one place is beyond the noise if it is this many standard deviations above its peers'.
_SPIKE_DEVIATIONS = 6
_SMALL_REMAINDER = 0.03  # of the step
# Every node gets this share of its time as a weight, so where no place stands out, a cell's excess is spread over all.
_LEAST_WEIGHT = 1e-3


class Account(NamedTuple):
    imbalance: Imbalance
    explained: Change
    unexplained: Change  # given the explained
    # By node: own time that is left once both are levelled, and that is beyond the peers' in its step.
    jitter_excess: Floats


class _HostOrDevice(NamedTuple):
    """One of a rank's two timelines. The host and the device run side by side, so each is compared apart."""

    nodes: Ints
    matrix: Floats  # with NaN in the cells that are not usable
    one_delay_ns: float
    lasting_delay_ns: float


class _Deviations(NamedTuple):
    """How far ranks are from their peers, place by place. An entry is one rank's time at one place in one step."""

    of_node: Floats  # by node of one timeline: its part of its entry's
    entry: Ints  # likewise
    of_entry: Floats  # how much more that rank spends there than its peers
    noise: Floats  # the standard deviation of that, over all the peers and steps


def has_small_remainder(imbalance: Imbalance, steps: StepSet) -> bool:
    return 1000 * imbalance.unexplained_us < _SMALL_REMAINDER * steps.step_ns


def account_for_imbalance(ledger: Ledger) -> Account:
    limits = _ON_A_DEVICE if ledger.job.has_device else _ON_A_CPU
    worths = upheld(ledger)
    faults = [worth for worth in worths if worth.suspect.blames]
    explained = sum((worth.suspect.change for worth in faults if worth.suspect.baseline is None), NO_CHANGE)
    outstanding, jitter = _outstanding_and_jitter(ledger, _unexplained_by_node(ledger, worths), limits)

    unexplained_ns = max(ledger.gain_ns(Change(outstanding), given=explained, sporadic=True), 0)
    jitter_ns = max(ledger.gain_ns(Change(jitter), given=explained + Change(outstanding), sporadic=True), 0)
    if jitter_ns > limits.all_jitter * ledger.step_ns:  # too much to be jitter
        outstanding, jitter = outstanding + jitter, np.zeros(len(jitter))
        unexplained_ns, jitter_ns = unexplained_ns + jitter_ns, 0
    explained_ns = combined_gain_ns(ledger, faults)
    # The explained part may be credited to steps that it was not measured on. The parts still fit into the step.
    unexplained_ns = min(unexplained_ns, ledger.step_ns - explained_ns)
    jitter_ns = min(jitter_ns, ledger.step_ns - explained_ns - unexplained_ns)

    explained_us = round(explained_ns) / 1000
    jitter_us = round(jitter_ns) / 1000
    unexplained_us = round(unexplained_ns) / 1000
    imbalance = Imbalance(
        total_us=round(explained_us + jitter_us + unexplained_us, 3),
        explained_us=explained_us,
        jitter_us=jitter_us,
        unexplained_us=unexplained_us,
    )
    return Account(imbalance, explained, unexplained=Change(outstanding), jitter_excess=jitter)


def _unexplained_by_node(ledger: Ledger, worths: list[Worth]) -> Floats:
    """The ranks' own time that no finding explains. Unlike the ledger's, it keeps that of suspects not upheld."""
    job, remainder = ledger.job, Remainder(ledger.job)
    for worth in worths:  # a shared cost is reported whole, with its unevenness
        remainder.take_out(worth.suspect.explains)
    node_ns = np.zeros(len(job.work))
    for block in blocks(len(job.pieces.node)):
        pieces = block.start + np.flatnonzero(~ledger.start_up[block])
        add_by(node_ns, job.pieces.node.take(pieces), np.maximum(remainder.of(pieces), 0))
    node_ns[ledger.node_cell < 0] = 0
    return node_ns


def _outstanding_and_jitter(ledger: Ledger, node_ns: Floats, limits: _Limits) -> tuple[Floats, Floats]:
    """By node: the time that stands out from the peers', in a whole step or at one place, and the remaining jitter."""
    timelines = _timelines(ledger, node_ns, limits)
    outstanding = np.zeros(len(node_ns))
    for timeline in timelines:
        if (excess := _excess_in_steps(ledger, timeline)).any():
            outstanding[timeline.nodes] += _by_node(ledger, node_ns, timeline, excess)

    levelled_ns = node_ns - outstanding
    jitter = np.zeros(len(node_ns))
    for timeline in timelines:
        deviations = _deviations(ledger, levelled_ns, timeline)
        is_spike = deviations.of_entry > np.maximum(timeline.one_delay_ns, _SPIKE_DEVIATIONS * deviations.noise)
        stands_out = gathered(is_spike, deviations.entry)
        jitter[timeline.nodes] = deviations.of_node
        outstanding[timeline.nodes[stands_out]] += deviations.of_node[stands_out]
        jitter[timeline.nodes[stands_out]] = 0
    return outstanding, jitter


def _timelines(ledger: Ledger, node_ns: Floats, limits: _Limits) -> list[_HostOrDevice]:
    def timeline(wanted: Mask, *, on_host: bool) -> _HostOrDevice:
        nodes = positions_of(wanted)
        totals = sum_by(gathered(ledger.node_cell, nodes), gathered(node_ns, nodes), ledger.present.size)
        totals = totals.reshape(ledger.shape)
        return _HostOrDevice(
            nodes=nodes,
            matrix=np.where(ledger.usable(totals, on_host), totals, np.nan),
            one_delay_ns=max(limits.one_delay * ledger.step_ns, HICCUP_NS if on_host else 0),
            lasting_delay_ns=limits.lasting_delay * ledger.step_ns,
        )

    job, compared = ledger.job, ledger.node_cell >= 0
    if not job.has_device:
        return [timeline(compared, on_host=True)]
    return [timeline(compared & job.node_on_host, on_host=True), timeline(compared & ~job.node_on_host, on_host=False)]


def _excess_in_steps(ledger: Ledger, timeline: _HostOrDevice) -> Floats:
    """By cell: what that rank has over its peers in that step, if that is beyond noise."""
    excess = np.zeros(ledger.shape)
    for rows, alike in _compared(ledger):
        matrix = timeline.matrix[rows] if alike else on_one_level(timeline.matrix[rows])
        found = spikes(matrix, timeline.one_delay_ns)
        late = found.high & (found.excess > timeline.one_delay_ns)
        if alike:
            high, effect = persistent(matrix, ledger.opens)
            late[high & (effect > timeline.lasting_delay_ns)] = True
        excess[rows] = np.where(late, found.excess, 0)
    return excess


def _by_node(ledger: Ledger, node_ns: Floats, timeline: _HostOrDevice, excess: Floats) -> Floats:
    """Within a cell, the excess is where the rank differs from its peers, as far as that can be told."""
    cell, time_ns = gathered(ledger.node_cell, timeline.nodes), gathered(node_ns, timeline.nodes)
    weight = np.maximum(_deviations(ledger, node_ns, timeline).of_node, 0) + _LEAST_WEIGHT * time_ns
    share = weight / sum_by(cell, weight, ledger.present.size).clip(1e-9)[cell]
    return np.minimum(share * excess.ravel()[cell], time_ns)


def _compared(ledger: Ledger) -> list[Peers]:
    """Outside a pipeline, ranks that wait for each other are compared even if their work differs."""
    if ledger.job.of_kind(Kind.SEND).any():
        return ledger.peers(Cause.COMPUTE)
    return [Peers(np.arange(ledger.shape[0]))]


def _deviations(ledger: Ledger, node_ns: Floats, timeline: _HostOrDevice) -> _Deviations:
    """A place is the stretch between two collectives. It is the same on peers that run equally many in the step."""
    cell, slot, time_ns = (
        gathered(by_node, timeline.nodes) for by_node in (ledger.node_cell, ledger.job.nodes.slot, node_ns)
    )

    # From here on, arrays are by entry.
    entry = row_numbers(cell, slot)
    totals = sum_by(entry, time_ns, 0)
    any_node = np.zeros(len(totals), np.int64)
    any_node[entry] = np.arange(len(entry))
    row, column = np.divmod(cell[any_node], ledger.width)
    last_slot = max_by(cell, slot, ledger.present.size)[cell[any_node]]
    place = row_numbers(np.array(ledger.study.layout.role)[row], last_slot, slot[any_node])
    place_in_step = row_numbers(place, column)
    usable = ~np.isnan(timeline.matrix[row, column])

    deviation = np.where(usable, totals - _median_by(place_in_step, totals, usable)[place_in_step], 0)
    noise = MAD_TO_DEVIATION * np.nan_to_num(quantile_by(place, np.abs(deviation), usable, 0.5))[place]
    return _Deviations(
        of_node=time_ns * gathered(deviation / totals.clip(1), entry), entry=entry, of_entry=deviation, noise=noise
    )


def _median_by(keys: Ints, values: Floats, counted: Mask) -> Floats:
    """For each key, the mean of its two middle values. `quantile_by` alone gives the lower of the two."""
    lower = quantile_by(keys, values, counted, 0.5)
    upper = -quantile_by(keys, -values, counted, 0.5)
    return (lower + upper) / 2
