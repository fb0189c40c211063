"""Places in the traces where a user can check a finding."""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.rank.labels import Label
from rankwise.analysis.results import Cause, Difference, Evidence
from rankwise.core.arrays import Floats, Ints, Mask, changes, sum_by
from rankwise.core.text import count, duration, short_name, size

# The first step of a run carries its start-up, so evidence from a later one is preferred.
_OPENING_WEIGHT = 0.25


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
    parts = job.parts
    size_bytes = job.collectives.size_bytes[parts.collective[share]]
    kind = str(KINDS[parts.kind[share]]).replace("unknown", "collective")
    return Evidence(
        rank=job.ranks[parts.row[share]],
        step=job.step_number(int(parts.step[share])),
        event=f"{kind} of {size(size_bytes)}" if size_bytes > 0 else kind,
        time_us=job.file_time_us(int(parts.node[share]), parts.start[share]),
        duration_us=int(parts.end[share] - parts.start[share]) / 1000,
        note=note,
    )


def largest_pieces(job: Job, savings: Savings, note: str) -> tuple[Evidence, ...]:
    opens = job.steps.opens[job.nodes.step[job.pieces.node[savings.pieces]]]
    weight = np.where(opens, _OPENING_WEIGHT, 1) * savings.amount
    return tuple(piece_evidence(job, int(savings.pieces[at]), note) for at in np.argsort(-weight, kind="stable")[:2])


def worst_pieces(ledger: Ledger, savings: Savings, most: int = 3) -> tuple[Evidence, ...]:
    """From each of the cells with the most excess, the largest piece of the work that differs most."""
    job = ledger.job
    cell, label = ledger.cell[savings.pieces], job.pieces.label[savings.pieces]
    excess = ledger.totals(*savings)
    ranking = (np.where(ledger.opens, _OPENING_WEIGHT, 1) * excess).ravel()
    found = []
    for worst in np.argsort(-ranking, kind="stable")[:most].tolist():
        if ranking[worst] <= 0:
            break
        inside = np.flatnonzero(cell == worst)
        inside = inside[label[inside] == sum_by(label[inside], savings.amount[inside], 0).argmax()]
        piece = int(savings.pieces[inside[savings.amount[inside].argmax()]])
        where = "this step" if job.steps.marked else "the trace"
        found.append(piece_evidence(job, piece, f"{duration(excess.ravel()[worst] / 1000)} of such time in {where}"))
    return tuple(found)


def longest_share(ledger: Ledger, times: Floats | Ints) -> int | None:
    """The share with the longest of these times in the ledger's steps, if any has one."""
    step = ledger.job.parts.step
    weight = np.where(ledger.holds(step), times, 0) * np.where(ledger.job.steps.opens[step], _OPENING_WEIGHT, 1)
    return int(weight.argmax()) if weight.any() else None


def worst_wait(ledger: Ledger, ranks: list[int]) -> tuple[Evidence, ...]:
    """The longest wait that leads back to one of these ranks."""
    job, parts, blame = ledger.job, ledger.job.parts, ledger.study.blame
    blamed = (np.isin(blame.rank, ranks) & job.collectives.matched)[parts.collective]
    if (share := longest_share(ledger, np.where(blamed, parts.wait, 0))) is None:
        return ()
    last, root = job.ranks[parts.row[parts.awaited[share]]], blame.rank[parts.collective[share]]
    note = f"waits {duration(parts.wait[share] / 1000)} for rank {last}"
    return (share_evidence(job, share, note if last == root else f"{note}, which rank {root} held up"),)


def longest_transfers(job: Job, collectives: Mask, note: str, most: int = 2) -> tuple[Evidence, ...]:
    parts = job.parts
    chosen = np.flatnonzero(collectives[parts.collective] & (parts.step >= 0))
    own = parts.collective[chosen]
    chosen = chosen[np.lexsort((-parts.transfer[chosen], own, -job.collectives.transfer[own]))]
    chosen = chosen[changes(parts.collective[chosen])][:most].tolist()
    return tuple(share_evidence(job, own, f"{duration(parts.transfer[own] / 1000)} {note}") for own in chosen)


def differences(ledger: Ledger, cause: Cause, cells: Mask, reference: Mask) -> tuple[Difference, ...]:
    """The labels that make up most of what some cells have over the reference cells, per step."""
    pieces, labels = ledger.job.pieces, ledger.job.labels

    def by_label_us(chosen: Mask) -> Floats:
        own = ledger.pieces(cause, chosen)
        return sum_by(pieces.label[own], ledger.left[own], len(labels)) / max(int(chosen.sum()), 1) / 1000

    own_us, peers_us = by_label_us(cells), by_label_us(reference)
    over = np.maximum(own_us - peers_us, 0)
    top = [label for label in np.argsort(-over, kind="stable")[:5].tolist() if over[label] > 0.05 * over.sum()]
    return tuple(
        Difference(labels[label].name, round(float(own_us[label]), 3), round(float(peers_us[label]), 3))
        for label in top
    )


def chief_label(job: Job, savings: Savings) -> tuple[Label, float]:
    """The label with most of the savings, and its share of them."""
    by_label = sum_by(job.pieces.label[savings.pieces], np.maximum(savings.amount, 0), 1)
    return job.labels[int(by_label.argmax())], float(by_label.max() / max(by_label.sum(), 1))


def mostly_in(found: tuple[Difference, ...], excess_us: float) -> str:
    """A clause that names where the excess is, if it is in few places."""
    if not found:
        return ""
    covered = np.cumsum([each.own_us - each.peers_us for each in found]) / max(excess_us, 1e-9)
    for number in (1, 2):
        if len(found) >= number and covered[number - 1] >= 0.6:
            return ", mostly in " + " and ".join(short_name(each.name, 45) for each in found[:number])
    return f", spread over {count(len(found), 'kind')} of work or more, led by {short_name(found[0].name, 45)}"
