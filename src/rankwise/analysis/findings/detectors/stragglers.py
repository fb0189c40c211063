"""Ranks that spend longer than their peers on one thing, step after step.

All the ranks that are late from one cause make one finding. Each of them hides the others, so that fixing any one alone
would gain little.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import could_be_waiting, is_at_fault, straggler
from rankwise.analysis.findings.ledger import Ledger, Peers
from rankwise.analysis.findings.outliers import Persistent, above_the_quickest, persistent
from rankwise.analysis.findings.savings import take_off
from rankwise.analysis.findings.suspect import NO_SAVINGS, Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence
from rankwise.core.arrays import Floats, Ints, Mask, median, median_along, stacked
from rankwise.core.text import numbered

_CAUSES = (Cause.COMPUTE, Cause.DATA_LOADING, Cause.GC, Cause.CHECKPOINT, Cause.COMPILE, Cause.HOST)
# Beside a far later rank, one that is late by less than this share of that rank's delay is left for another day.
_BESIDE_THE_WORST = 0.25
# Where half of a host's ranks are late, so is any other there that has this share of their delay.
_ON_A_LATE_HOST = 0.4
# Between ranks with different jobs, host time is a fault only if this much of the excess is outside operators.
_MOSTLY_PAUSES = 0.75
# How far healthy ranks differ for good, as a share of their time. On the host it must also be this share of the step.
_LIKE_DEVICES = 0.06
_LIKE_HOSTS = 0.35
_LEAST_HOST_GAP = 0.05
_OTHER_JOB = 0.6  # a few ranks that compute this much less than the rest have another job, as a coordinator has
# As multiples of the smallest gain that is reported: the least delay that counts, and that which gets a note if hidden.
_LEAST_DELAY = 0.5
_NOTEWORTHY_DELAY = 2

_MOST_RANKS = Caveat(Confidence.MEDIUM, "These are most of the ranks. The gain assumes that they can match the rest.")


def find_stragglers(ledger: Ledger) -> Iterator[Suspect]:
    for cause in _CAUSES:
        late, effect = _late_rows(ledger, cause)
        savings, reference = like_peers(ledger, cause, late)
        if not len(savings.pieces):
            continue
        suspect = straggler(ledger, cause, ledger.cells(np.flatnonzero(late)), savings, reference)
        if 2 * late.sum() > len(late):
            suspect = replace(suspect, caveats=(*suspect.caveats, _MOST_RANKS))
        if effect[late].max() > _NOTEWORTHY_DELAY * ledger.least_ns:
            more = f"more {cause.replace('_', ' ')} time on {numbered('rank', suspect.ranks)}"
            suspect = replace(
                suspect, if_hidden=f"There is {more} than on like ranks, but it is hidden, and costs little."
            )
        yield suspect


def _late_rows(ledger: Ledger, cause: Cause) -> Persistent:
    """The rows that are late from this cause in nearly every step, by enough to matter and through their own fault."""
    matrix = ledger.matrix(cause)
    high, effect = np.zeros(len(matrix), bool), np.zeros(len(matrix))
    for peers in comparable_peers(ledger, cause):
        high[peers.rows], effect[peers.rows] = _always_late(ledger, cause, matrix[peers.rows], peers)
    high &= effect > _LEAST_DELAY * ledger.least_ns
    worst_ns = effect[high].max(initial=0)
    high &= (effect > ledger.least_ns) | (effect > _BESIDE_THE_WORST * worst_ns)
    late = _with_their_hosts(ledger, high, effect)
    for peers in comparable_peers(ledger, cause):
        if not _are_at_fault(ledger, cause, peers, late):
            late[peers.rows] = False
    return Persistent(late, effect)


def _always_late(ledger: Ledger, cause: Cause, matrix: Floats, peers: Peers) -> Persistent:
    """Those that stand out from the middle, unless the middle is itself well behind the quickest."""
    outliers = persistent(matrix, ledger.opens)
    if not peers.alike:
        return outliers
    usual_ns = median(matrix[~np.isnan(matrix)])
    if cause is Cause.COMPUTE and ledger.job.has_device:
        gap_ns = _LIKE_DEVICES * usual_ns
    else:
        gap_ns = max(_LIKE_HOSTS * usual_ns, _LEAST_HOST_GAP * ledger.step_ns)
    behind = above_the_quickest(matrix, ledger.opens, gap_ns)
    are_most = 2 * behind.high.sum() > len(matrix)
    if are_most and cause is Cause.COMPUTE and median(behind.effect[behind.high]) > _OTHER_JOB * usual_ns:
        return outliers
    if are_most or (behind.high.any() and not outliers.high.any()):
        return behind
    return outliers


def comparable_peers(ledger: Ledger, cause: Cause) -> list[Peers]:
    """Stages with one rank each differ in their compute, but little on the host."""
    return [peers for peers in ledger.peers(cause) if peers.alike or cause is Cause.HOST]


def like_peers(ledger: Ledger, cause: Cause, late: Mask) -> tuple[Savings, Mask]:
    """What brings the late rows down to their peers that are not late, and those peers' cells."""
    matrix = ledger.matrix(cause)
    savings, references = [NO_SAVINGS], np.zeros(ledger.shape, bool)
    for peers in comparable_peers(ledger, cause):
        late_rows, others = peers.rows[late[peers.rows]], peers.rows[~late[peers.rows]]
        if not len(late_rows) or not len(others):
            continue
        over = matrix[late_rows] - median_along(matrix[others], 0)
        usually_over = median_along(over, 1)[:, None]  # stands in for the cells that are not usable
        excess = np.zeros(ledger.shape)
        excess[late_rows] = np.nan_to_num(np.where(np.isnan(over), usually_over, over))
        reference = _reference(ledger, matrix, others)
        savings.append(take_off(ledger, cause, excess, reference))
        references |= reference
    return stacked(savings), references


def _reference(ledger: Ledger, matrix: Floats, rows: Ints) -> Mask:
    return ledger.cells(rows) & ~np.isnan(matrix)


def _are_at_fault(ledger: Ledger, cause: Cause, peers: Peers, late: Mask) -> bool:
    """Whether those of these peers that take longer are the cause of any waiting, and not its victims."""
    late_peers = np.zeros(len(late), bool)
    late_peers[peers.rows] = late[peers.rows]
    if not late_peers.any() or not could_be_waiting(ledger.job, cause):
        return True
    if peers.alike:
        reference = _reference(ledger, ledger.matrix(cause), peers.rows[~late[peers.rows]])
        return is_at_fault(ledger, cause, ledger.cells(np.flatnonzero(late_peers)), reference)
    savings, _ = like_peers(ledger, cause, late_peers)
    outside_operators = ledger.job.pieces_where(lambda label: not label.is_event)[savings.pieces]
    return bool(savings.amount[outside_operators].sum() >= _MOSTLY_PAUSES * savings.amount.sum())


def _with_their_hosts(ledger: Ledger, high: Mask, effect: Floats) -> Mask:
    """One fault slows a whole host, though noise may keep some of its ranks from standing out."""
    by_host: dict[str, list[int]] = defaultdict(list)
    for row, host in enumerate(ledger.job.hosts):
        if host:
            by_host[host].append(row)
    late = high.copy()
    for rows in by_host.values():
        host_effect, host_high = effect[rows], high[rows]
        half_are_late = 2 * host_high.sum() >= len(rows)
        if half_are_late and host_effect.min() > _ON_A_LATE_HOST * median(host_effect[host_high]):
            late[rows] = True
    return late
