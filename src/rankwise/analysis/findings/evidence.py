"""Places in the traces where a user can check a finding."""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger, Relief
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.results import Difference, Evidence
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, Mask, changes, sum_by
from rankwise.core.text import count, duration, short_name, size


def piece_evidence(job: Job, piece: int, note: str, pieces: Pieces | None = None, event: str = "") -> Evidence:
    """Of one of the job's pieces, or of one from another table, which then needs a name."""
    pieces = pieces or job.pieces
    node = int(pieces.node[piece])
    return Evidence(
        rank=job.ranks[job.node_row[node]],
        step=job.step_number(int(job.nodes.step[node])),
        event=event or job.labels[pieces.label[piece]][1],
        time_us=job.file_time_us(node, pieces.at[piece]),
        duration_us=int(pieces.longest[piece]) / 1000,
        note=note,
    )


def share_evidence(job: Job, share: int, note: str) -> Evidence:
    shares = job.shares
    size_bytes = job.collectives.size_bytes[shares.collective[share]]
    kind = str(KINDS[shares.kind[share]]).replace("unknown", "collective")
    return Evidence(
        rank=job.ranks[shares.row[share]],
        step=job.step_number(int(shares.step[share])),
        event=f"{kind} of {size(size_bytes)}" if size_bytes > 0 else kind,
        time_us=job.file_time_us(int(shares.node[share]), shares.start[share]),
        duration_us=int(shares.end[share] - shares.start[share]) / 1000,
        note=note,
    )


def worst_pieces(ledger: Ledger, relief: Relief, most: int = 3) -> tuple[Evidence, ...]:
    """From each of the cells with the most excess, the largest piece of the work that differs most."""
    job = ledger.job
    if not len(relief.pieces):
        return ()
    cell, label = ledger.cell[relief.pieces], job.pieces.label[relief.pieces]
    excess = ledger.totals(relief.pieces, relief.amount)
    ranking = np.where(ledger.opens, excess / 4, excess).ravel()
    found = []
    for worst in np.argsort(-ranking, kind="stable")[:most].tolist():
        if ranking[worst] <= 0:
            break
        inside = np.flatnonzero(cell == worst)
        inside = inside[label[inside] == sum_by(label[inside], relief.amount[inside], 0).argmax()]
        piece = int(relief.pieces[inside[relief.amount[inside].argmax()]])
        where = "this part of the trace" if ledger.sliced else "this step"
        found.append(piece_evidence(job, piece, f"{duration(excess.ravel()[worst] / 1000)} of such time in {where}"))
    return tuple(found)


def worst_wait(study: Study, rows: list[int]) -> tuple[Evidence, ...]:
    """The longest wait that leads back to one of these rows."""
    job, shares = study.job, study.job.shares
    blamed = (np.isin(study.roots, rows) & job.collectives.matched)[shares.collective]
    waits = np.where(blamed & (shares.step >= 0), shares.wait, 0)
    waits = np.where(job.steps.opens[shares.step], waits // 4, waits)
    if not waits.any():
        return ()
    share = int(waits.argmax())
    last, root = job.ranks[shares.row[shares.awaited[share]]], job.ranks[study.roots[shares.collective[share]]]
    note = f"waits {duration(shares.wait[share] / 1000)} for rank {last}"
    return (share_evidence(job, share, note if last == root else f"{note}, which rank {root} held up"),)


def longest_transfers(job: Job, collectives: Mask, note: str, most: int = 2) -> tuple[Evidence, ...]:
    shares = job.shares
    chosen = np.flatnonzero(collectives[shares.collective] & (shares.step >= 0))
    own = shares.collective[chosen]
    chosen = chosen[np.lexsort((-shares.transfer[chosen], own, -job.collectives.transfer[own]))]
    chosen = chosen[changes(shares.collective[chosen])][:most].tolist()
    return tuple(share_evidence(job, own, f"{duration(shares.transfer[own] / 1000)} {note}") for own in chosen)


def differences(ledger: Ledger, own: Ints, own_cells: int, theirs: Ints, their_cells: int) -> tuple[Difference, ...]:
    """The labels that make up most of what one set of pieces has over another, per step."""
    pieces, labels = ledger.job.pieces, ledger.job.labels
    mine, peers = (
        sum_by(pieces.label[chosen], pieces.time[chosen], len(labels)) * ledger.columns_per_step / max(cells, 1) / 1000
        for chosen, cells in ((own, own_cells), (theirs, their_cells))
    )
    over = np.maximum(mine - peers, 0)
    top = [label for label in np.argsort(-over, kind="stable")[:5].tolist() if over[label] > 0.05 * over.sum()]
    return tuple(
        Difference(labels[label][1], round(float(mine[label]), 3), round(float(peers[label]), 3)) for label in top
    )


def mostly_in(found: tuple[Difference, ...], excess_us: float) -> str:
    """A clause that names where the excess is, if it is in few places."""
    if not found:
        return ""
    shares = np.cumsum([each.own_us - each.peers_us for each in found]) / max(excess_us, 1e-9)
    for number in (1, 2):
        if len(found) >= number and shares[number - 1] >= 0.6:
            return ", mostly in " + " and ".join(short_name(each.name, 45) for each in found[:number])
    return f", spread over {count(len(found), 'kind')} of work or more, led by {short_name(found[0].name, 45)}"
