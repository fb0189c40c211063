"""Places in the traces where a user can check a finding."""

import numpy as np

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.rank.labels import Label
from rankwise.analysis.results import Cause, Difference, Evidence
from rankwise.core.arrays import Floats, Ints, Mask, add_by, changes, sum_by
from rankwise.core.collectives import Kind
from rankwise.core.long_arrays import blocks
from rankwise.core.text import count, duration, short_name, size

# The first step of a run carries its start-up, so evidence from a later one is preferred.
_OPENING_WEIGHT = 0.25
# A finding lists at most this many labels, and only those with this share of the excess.
_MOST_DIFFERENCES = 5
_LEAST_DIFFERENCE = 0.05
# The excess is "mostly in" one or two labels if they hold this share of it.
_MOSTLY = 0.6
_PIECES_SHOWN = 2
# The most characters of a label's name within a claim.
NAME_LENGTH = 45


def prefer_later_steps(opens: Mask) -> Floats:
    """Weights for choosing evidence, given whether each candidate is in the first step of a run."""
    return np.where(opens, _OPENING_WEIGHT, 1)


def piece_evidence(job: Job, piece: int, note: str, pieces: Pieces | None = None, event: str = "") -> Evidence:
    """Of one of the job's pieces, or of one from another table, which then needs a name."""
    table = pieces or job.pieces
    node = int(table.node[piece])
    return Evidence(
        rank=job.ranks[job.node_row[node]],
        step=job.step_number(int(job.nodes.step[node])),
        event=event or job.labels[table.label[piece]].name,
        time_us=job.file_time_us(node, int(pieces.at[piece] if pieces else job.piece_start(piece))),
        duration_us=int(table.longest[piece]) / 1000,
        note=note,
    )


def part_evidence(job: Job, part: int, note: str) -> Evidence:
    """Of one member's part in a collective."""
    parts = job.parts
    size_bytes = job.collectives.size_bytes[parts.collective[part]]
    kind = KINDS[parts.kind[part]]
    name = "collective" if kind is Kind.UNKNOWN else str(kind)
    return Evidence(
        rank=job.ranks[parts.row[part]],
        step=job.step_number(int(parts.step[part])),
        event=f"{name} of {size(size_bytes)}" if size_bytes > 0 else name,
        time_us=job.file_time_us(int(parts.node[part]), parts.start[part]),
        duration_us=int(parts.end[part] - parts.start[part]) / 1000,
        note=note,
    )


def largest_first(values: Floats | Ints, most: int | None = None) -> list[int]:
    """The positions of the largest values. Equal ones keep their order."""
    if most is None or len(values) <= most:
        return np.argsort(-values, kind="stable").tolist()
    candidates = np.flatnonzero(~(-values > np.partition(-values, most - 1)[most - 1]))  # NaN is the least of all
    return candidates[np.argsort(-values[candidates], kind="stable")[:most]].tolist()


def largest_pieces(job: Job, savings: Savings, note: str) -> tuple[Evidence, ...]:
    pieces = heaviest(job, savings).pieces.tolist()
    return tuple(piece_evidence(job, piece, note) for piece in pieces)


def heaviest(job: Job, savings: Savings) -> Savings:
    """The few that make the best evidence, the best first."""
    opens = job.steps.opens[job.nodes.step[job.pieces.node[savings.pieces]]]
    chosen = largest_first(prefer_later_steps(opens) * savings.amount, _PIECES_SHOWN)
    return Savings(savings.pieces[chosen], savings.amount[chosen])


def worst_pieces(ledger: Ledger, savings: Savings, most: int = 3) -> tuple[Evidence, ...]:
    """From each of the cells with the most excess, the largest piece of the work that differs most."""
    job = ledger.job
    cell, label = ledger.cell(savings.pieces), job.pieces.label[savings.pieces]
    excess = ledger.totals(*savings)
    weight = (prefer_later_steps(ledger.opens) * excess).ravel()
    where = "this step" if job.steps.marked else "the trace"
    found = []
    for worst_cell in largest_first(weight, most):
        if weight[worst_cell] <= 0:
            break
        in_cell = np.flatnonzero(cell == worst_cell)
        worst_label = sum_by(label[in_cell], savings.amount[in_cell], 0).argmax()
        with_label = in_cell[label[in_cell] == worst_label]
        piece = int(savings.pieces[with_label[savings.amount[with_label].argmax()]])
        note = f"{duration(excess.ravel()[worst_cell] / 1000)} of such time in {where}"
        found.append(piece_evidence(job, piece, note))
    return tuple(found)


def longest_part(ledger: Ledger, times: Floats | Ints) -> int | None:
    """The part with the longest of these times in the ledger's steps, if any has one."""
    step = ledger.job.parts.step
    weight = np.where(ledger.holds(step), times, 0) * prefer_later_steps(ledger.job.steps.opens[step])
    return int(weight.argmax()) if weight.any() else None


def worst_wait(ledger: Ledger, ranks: list[int]) -> tuple[Evidence, ...]:
    """The longest wait that leads back to one of these ranks."""
    job, parts, blame = ledger.job, ledger.job.parts, ledger.study.blame
    blamed = (np.isin(blame.rank, ranks) & job.collectives.matched)[parts.collective]
    part = longest_part(ledger, np.where(blamed, parts.wait, 0))
    if part is None:
        return ()
    last_rank = job.ranks[parts.row[parts.awaited[part]]]
    blamed_rank = blame.rank[parts.collective[part]]
    note = f"waits {duration(parts.wait[part] / 1000)} for rank {last_rank}"
    if last_rank != blamed_rank:
        note += f", which rank {blamed_rank} held up"
    return (part_evidence(job, part, note),)


def longest_transfers(job: Job, collectives: Mask, note: str, most: int = 2) -> tuple[Evidence, ...]:
    """From each of the slowest of these collectives, the part with the longest transfer."""
    parts = job.parts
    chosen = np.flatnonzero(collectives[parts.collective] & (parts.step >= 0))
    collective = parts.collective[chosen]
    # The slowest collective comes first, and within each collective the slowest part.
    ordered = chosen[np.lexsort((-parts.transfer[chosen], collective, -job.collectives.transfer[collective]))]
    longest = ordered[changes(parts.collective[ordered])][:most].tolist()
    return tuple(part_evidence(job, part, f"{duration(parts.transfer[part] / 1000)} {note}") for part in longest)


def differences(ledger: Ledger, cause: Cause, cells: Mask, reference: Mask) -> tuple[Difference, ...]:
    """The labels that make up most of what some cells have over the reference cells, per step."""
    labels = ledger.job.labels

    def by_label_us(chosen: Mask) -> Floats:
        total_ns = np.zeros(len(labels))
        for pieces in ledger.blocks_of_pieces(cause, chosen):
            add_by(total_ns, ledger.job.pieces.label[pieces], ledger.left(pieces))
        return total_ns / max(int(chosen.sum()), 1) / 1000

    own_us, peers_us = by_label_us(cells), by_label_us(reference)
    excess_us = np.maximum(own_us - peers_us, 0)
    return tuple(
        Difference(labels[label].name, round(float(own_us[label]), 3), round(float(peers_us[label]), 3))
        for label in largest_first(excess_us, _MOST_DIFFERENCES)
        if excess_us[label] > _LEAST_DIFFERENCE * excess_us.sum()
    )


def chief_label(job: Job, savings: Savings) -> tuple[Label, float]:
    """The label with most of the savings, and its share of them."""
    by_label = np.zeros(len(job.labels))
    for block in blocks(len(savings.pieces)):
        add_by(by_label, job.pieces.label[savings.pieces[block]], np.maximum(savings.amount[block], 0))
    return chief_among(job, by_label)


def chief_among(job: Job, by_label: Floats) -> tuple[Label, float]:
    """The label with the largest of these totals, and its share of them."""
    return job.labels[int(by_label.argmax())], float(by_label.max() / max(by_label.sum(), 1))


def mostly_in(found: tuple[Difference, ...], excess_us: float) -> str:
    """A clause that names where the excess is, if it is in few places."""
    if not found:
        return ""
    names = [short_name(difference.name, NAME_LENGTH) for difference in found]
    covered = np.cumsum([difference.own_us - difference.peers_us for difference in found]) / max(excess_us, 1e-9)
    for number in (1, 2):
        if len(found) >= number and covered[number - 1] >= _MOSTLY:
            return ", mostly in " + " and ".join(names[:number])
    return f", spread over {count(len(found), 'kind')} of work or more, led by {names[0]}"
