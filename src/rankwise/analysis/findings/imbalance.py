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
from rankwise.analysis.findings.worth import combined_gain_ns, upheld
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.results import Cause, Imbalance
from rankwise.core.arrays import Floats, Ints, Mask, max_by, quantile_by, row_numbers, sum_by
from rankwise.core.collectives import Kind


class _Limits(NamedTuple):
    """As shares of the step."""

    one_delay: float  # the longest that is jitter, however steady the job is otherwise
    lasting_delay: float  # the same, for a delay in every step
    all_jitter: float


# Simulated GPUs whose kernels vary by 10% lose up to 12% of a step. Healthy gloo ranks on a virtual machine lost
# up to a quarter, since a core's speed wanders by a third and stays there for seconds.
_ON_A_DEVICE = _Limits(one_delay=0.08, lasting_delay=0.01, all_jitter=0.15)
_ON_A_CPU = _Limits(one_delay=0.45, lasting_delay=0.35, all_jitter=0.35)
_SPIKE_DEVIATIONS = 6
_SMALL_REMAINDER = 0.03  # of the step


class Account(NamedTuple):
    imbalance: Imbalance
    explained: Change
    unexplained: Change  # given the explained
    # By node: own time that is left once both are levelled, and that is beyond the peers' in its step.
    jitter_excess: Floats


def has_small_remainder(imbalance: Imbalance, steps: StepSet) -> bool:
    return 1000 * imbalance.unexplained_us < _SMALL_REMAINDER * steps.step_ns


def account_for_imbalance(ledger: Ledger) -> Account:
    job, limits = ledger.job, _ON_A_DEVICE if ledger.job.has_device else _ON_A_CPU
    worths = upheld(ledger)
    faults = [worth for worth in worths if worth.suspect.blames]
    explained = sum((worth.suspect.change for worth in faults if worth.suspect.baseline is None), NO_CHANGE)

    time = job.pieces.time.astype(np.float64)
    for worth in worths:  # a shared cost is reported whole, with its unevenness
        np.subtract.at(time, worth.suspect.explains.pieces, worth.suspect.explains.amount)
    own = job.node_totals(np.where(ledger.start_up | (ledger.cell < 0), 0, np.maximum(time, 0)))
    sides = _sides(ledger, own, limits)
    outstanding = sum((_outstanding_cells(ledger, own, side) for side in sides), np.zeros(len(own)))
    deviation, is_outstanding = _deviations_by_place(ledger, own - outstanding, sides)
    outstanding += np.where(is_outstanding, deviation, 0)
    jitter = np.where(is_outstanding, 0, deviation)

    unexplained_ns = max(ledger.gain_ns(Change(outstanding), explained, sporadic=True), 0)
    jitter_ns = max(ledger.gain_ns(Change(jitter), explained + Change(outstanding), sporadic=True), 0)
    if jitter_ns > limits.all_jitter * ledger.step_ns:
        outstanding, jitter = outstanding + jitter, np.zeros(len(own))
        unexplained_ns, jitter_ns = unexplained_ns + jitter_ns, 0
    explained_ns = combined_gain_ns(ledger, faults)
    # The explained part may be credited to steps that it was not measured on. The parts still fit into the step.
    unexplained_ns = min(unexplained_ns, ledger.step_ns - explained_ns)
    jitter_ns = min(jitter_ns, ledger.step_ns - explained_ns - unexplained_ns)
    explained_us, jitter_us, unexplained_us = (round(each) / 1000 for each in (explained_ns, jitter_ns, unexplained_ns))
    imbalance = Imbalance(round(explained_us + jitter_us + unexplained_us, 3), explained_us, jitter_us, unexplained_us)
    return Account(imbalance, explained, Change(outstanding), jitter)


class _Side(NamedTuple):
    """The host's time and the device's run side by side, so each is compared apart."""

    nodes: Ints
    matrix: Floats  # with NaN in the cells that are not usable
    one_delay_ns: float
    lasting_delay_ns: float


def _sides(ledger: Ledger, own: Floats, limits: _Limits) -> list[_Side]:
    job, compared, sides = ledger.job, ledger.node_cell >= 0, []
    for on_host in (True, False) if job.has_device else (True,):
        nodes = np.flatnonzero(compared & ((job.node_on_host == on_host) | (not job.has_device)))
        totals = sum_by(ledger.node_cell[nodes], own[nodes], ledger.present.size).reshape(ledger.shape)
        one_delay_ns = max(limits.one_delay * ledger.step_ns, HICCUP_NS if on_host else 0)
        sides.append(
            _Side(
                nodes,
                np.where(ledger.usable(totals, on_host), totals, np.nan),
                one_delay_ns,
                limits.lasting_delay * ledger.step_ns,
            )
        )
    return sides


def _outstanding_cells(ledger: Ledger, own: Floats, side: _Side) -> Floats:
    """By node: its part of what its rank has over its peers in that step, where that is beyond the noise."""
    cell = ledger.node_cell[side.nodes]
    matrix, least_ns, excess = side.matrix, side.one_delay_ns, np.zeros(ledger.shape)
    for rows, alike in _compared(ledger):
        part = matrix[rows] if alike else on_one_level(matrix[rows])
        struck, over = spikes(part, least_ns)
        late = struck & (over > least_ns)
        if alike:
            high, effect = persistent(part, ledger.opens)
            late[high & (effect > side.lasting_delay_ns)] = True
        excess[rows] = np.where(late, over, 0)

    # Within a cell, the excess is where the rank differs from its peers, as far as that can be told.
    weight = np.zeros(len(own))
    weight[side.nodes] = np.maximum(_deviations(ledger, own, side)[0], 0) + 1e-3 * own[side.nodes]
    share = weight[side.nodes] / sum_by(cell, weight[side.nodes], ledger.present.size).clip(1e-9)[cell]
    result = np.zeros(len(own))
    result[side.nodes] = np.minimum(share * excess.ravel()[cell], own[side.nodes])
    return result


def _compared(ledger: Ledger) -> list[Peers]:
    """Outside a pipeline, ranks that wait for each other are compared even if their work differs."""
    if ledger.job.of_kind(Kind.SEND).any():
        return ledger.peers(Cause.COMPUTE)
    return [Peers(np.arange(ledger.shape[0]))]


def _deviations_by_place(ledger: Ledger, own: Floats, sides: list[_Side]) -> tuple[Floats, Mask]:
    """By node: its part of how far its rank is from its peers at that place, and whether that is beyond the noise."""
    deviation, is_outstanding = np.zeros(len(own)), np.zeros(len(own), bool)
    for side in sides:
        deviation[side.nodes], of_place, noise = _deviations(ledger, own, side)
        is_outstanding[side.nodes] = of_place > np.maximum(side.one_delay_ns, _SPIKE_DEVIATIONS * noise)
    return deviation, is_outstanding


def _deviations(ledger: Ledger, own: Floats, side: _Side) -> tuple[Floats, Floats, Floats]:
    """For a side's nodes: each one's part of its place's deviation, that whole deviation, and the usual one there.

    A place is the stretch between two collectives. It is the same place on peers that run equally many in the step.
    """
    job = ledger.job
    cell, slot, time = ledger.node_cell[side.nodes], job.nodes.slot[side.nodes], own[side.nodes]
    entry = row_numbers(cell, slot)
    totals, first = sum_by(entry, time, 0), np.unique(entry, return_index=True)[1]
    row, column = np.divmod(cell[first], ledger.width)
    slots = max_by(cell, slot, ledger.present.size)[cell[first]]
    stretch = row_numbers(np.array(ledger.study.layout.role)[row], slots, slot[first])
    place, usable = row_numbers(stretch, column), ~np.isnan(side.matrix[row, column])
    middle = (quantile_by(place, totals, usable, 0.5) - quantile_by(place, -totals, usable, 0.5)) / 2
    deviation = np.where(usable, totals - middle[place], 0)
    noise = 1.4826 * np.nan_to_num(quantile_by(stretch, np.abs(deviation), usable, 0.5))[stretch]
    return time * (deviation / totals.clip(1))[entry], deviation[entry], noise[entry]
