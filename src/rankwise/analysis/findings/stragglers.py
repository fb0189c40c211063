"""Ranks that spend longer than their peers on one thing, step after step."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.contrast import persistent
from rankwise.analysis.findings.evidence import differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import COSTS, Ledger, Relief, combined
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Suspect
from rankwise.analysis.job.model import Job
from rankwise.analysis.results import Cause, Confidence, Difference, FindingKind
from rankwise.core.arrays import Floats, Mask, median, median_along
from rankwise.core.text import capitalised, duration, listing, numbered, printable

_MOST_APART = 4  # more sets of late ranks than this, with one cause, are told as one

_SUBJECTS = {
    Cause.COMPUTE: "compute",
    Cause.DATA_LOADING: "data loader",
    Cause.GC: "garbage collection",
    Cause.CHECKPOINT: "checkpoint saving",
    Cause.COMPILE: "recompiling",
    Cause.HOST: "unexplained CPU time",
}


def find_stragglers(ledger: Ledger) -> Iterator[Suspect]:
    least = 0.5 * LEAST_SHARE * ledger.study.period_ns / ledger.columns_per_step
    for cause in COSTS:
        matrix = ledger.matrix(cause)
        high, effect = np.zeros(len(matrix), bool), np.zeros(len(matrix))
        for peers in ledger.peer_sets(cause):
            high[peers], effect[peers], _ = persistent(matrix[peers], ledger.opens)
        clusters = _clusters(ledger.job, high & (effect > least), effect)
        late = np.isin(np.arange(len(matrix)), [row for rows in clusters for row in rows])
        for rows in clusters:
            relief, reference = like_peers(ledger, cause, rows, late)
            if len(relief.pieces) and not _stage_has_more_to_launch(ledger, cause, rows, relief):
                yield straggler(ledger, cause, rows, relief, reference)
                ledger.claim(relief)


def _stage_has_more_to_launch(ledger: Ledger, cause: Cause, rows: list[int], relief: Relief) -> bool:
    """Between ranks with different jobs, only host time outside operators is a fault."""
    role, job = ledger.study.layout.role, ledger.job
    if cause is not Cause.HOST or role.count(role[rows[0]]) > 1:
        return False
    is_pause = np.array([not is_event for _, _, is_event, _ in job.labels], bool)[job.pieces.label[relief.pieces]]
    return bool(relief.amount[is_pause].sum() < 0.75 * relief.amount.sum())


def like_peers(ledger: Ledger, cause: Cause, rows: list[int], late: Mask) -> tuple[Relief, Mask]:
    """What brings these rows down to their peers that are not late, and those peers' cells."""
    matrix = ledger.matrix(cause)
    reliefs, references = [Relief(np.zeros(0, np.int64), np.zeros(0))], np.zeros(ledger.shape, bool)
    for peers in ledger.peer_sets(cause):
        own, others = peers[np.isin(peers, rows)], peers[~late[peers]]
        if len(own) and len(others):
            excess = np.zeros(ledger.shape)
            over = matrix[own] - median_along(matrix[others], 0)
            excess[own] = np.nan_to_num(np.where(np.isnan(over), median_along(over, 1)[:, None], over))
            reference = ledger.cells(others) & ~np.isnan(matrix)
            reliefs.append(ledger.relieve(cause, excess, reference))
            references |= reference
    return combined(reliefs), references


def _clusters(job: Job, high: Mask, effect: Floats) -> list[list[int]]:
    """Late ranks go together when one fault could explain them: a whole host, or like delays on one host."""
    by_host: dict[object, list[int]] = defaultdict(list)
    run = 0
    for row, host in enumerate(job.hosts):
        # With no host names, neighbouring ranks are taken to share a host.
        run += not (row and high[row] and high[row - 1] and job.ranks[row] == job.ranks[row - 1] + 1)
        by_host[host or run].append(row)
    clusters: list[list[int]] = []
    for rows in by_host.values():
        late = sorted((row for row in rows if high[row]), key=lambda row: -effect[row])
        if 2 * len(late) >= len(rows) and effect[rows].min() > median(effect[late]) / 2.5:
            clusters.append(rows)
            continue
        for index, row in enumerate(late):
            if index and effect[row] > effect[clusters[-1][0]] / 1.25:
                clusters[-1].append(row)
            else:
                clusters.append([row])
    if len(clusters) > _MOST_APART:
        clusters.sort(key=lambda rows: -effect[rows].max())
        clusters[1:] = [[row for rows in clusters[1:] for row in rows]]
    return [sorted(rows) for rows in clusters]


def straggler(
    ledger: Ledger, cause: Cause, rows: list[int], relief: Relief, reference: Mask, struck: Mask | None = None
) -> Suspect:
    """`struck` gives the cells in which it was late, where that is not all of them."""
    job, matrix = ledger.job, ledger.matrix(cause)
    cells = (ledger.cells(rows) if struck is None else struck) & ~np.isnan(matrix)
    own_us, peers_us = (float(np.mean(matrix[each])) * ledger.columns_per_step / 1000 for each in (cells, reference))
    found = differences(
        ledger, ledger.pieces(cause, cells), int(cells.sum()), ledger.pieces(cause, reference), int(reference.sum())
    )
    when = job.per_step if struck is None else f"in {struck.any(0).sum()} of {ledger.width} steps"
    peers = f"{duration(peers_us)} on" if peers_us else "none on"
    detail = mostly_in(found, own_us - peers_us) if cause in (Cause.COMPUTE, Cause.HOST) else ""
    peer_rows = (reference & ~ledger.cells(rows)).sum(1) > 0
    # A wait that went unnoticed looks like host time, and on shared cores a victim's operators run slower.
    in_doubt = cause is Cause.HOST or (cause is Cause.COMPUTE and not job.has_device)
    caveats = () if struck is None else (Caveat(Confidence.MEDIUM, "It is late in some steps only."),)
    return Suspect(
        kind=FindingKind.STRAGGLER,
        rows=rows,
        cause=cause,
        change=ledger.change(relief),
        claim=(
            f"{subject_of(job, rows, cause)} holds the job back: it takes {duration(own_us)} {when}, "
            f"against {peers} {'its' if len(rows) == 1 else 'their'} peers{detail}."
        ),
        advice=_advice(job, rows, cause, found, own_us / max(peers_us, 1e-9)),
        evidence=worst_pieces(ledger, relief, 2) + worst_wait(ledger.study, rows),
        differences=found,
        caveats=caveats,
        sporadic=struck is not None,
        wait_deficit_ns=ledger.wait_deficit(rows, peer_rows) if in_doubt else None,
    )


def subject_of(job: Job, rows: list[int], cause: Cause) -> str:
    ranks = numbered("rank", (job.ranks[row] for row in rows))
    if len(rows) == 1:
        return capitalised(f"{ranks}'s {_SUBJECTS[cause]}")
    host = job.hosts[rows[0]]
    whole_host = host and rows == [row for row, own in enumerate(job.hosts) if own == host]
    subject = "data loading" if cause is Cause.DATA_LOADING else _SUBJECTS[cause]
    return capitalised(f"{subject} on {ranks}" + (f", all of host {printable(host or '')}," if whole_host else ""))


def _advice(job: Job, rows: list[int], cause: Cause, found: tuple[Difference, ...], ratio: float) -> str:
    if cause is not Cause.COMPUTE:
        return advice.ONE_RANK[cause]
    excess = [(each.own_us - each.peers_us, each.peers_us) for each in found]
    if sum(over for over, peers in excess if not peers) > 0.6 * sum(over for over, _ in excess):
        return advice.EXTRA_WORK.format(rank=job.ranks[rows[0]])
    alike = all(each.own_us - each.peers_us <= 1.5 * (ratio - 1) * each.peers_us for each in found)
    names = sorted({printable(name[:60]) for row in rows if (name := job.hosts[row])})
    host = listing(names) or f"the host of {numbered('rank', (job.ranks[row] for row in rows))}"
    if job.has_device and alike:
        return advice.SLOW_DEVICE.format(host=host)
    return advice.SLOW_WORK.format(host=host, hardware="device" if job.has_device else "cores")
