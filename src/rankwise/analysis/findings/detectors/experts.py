"""Uneven routing in a mixture of experts.

The experts run between two all-to-alls: a dispatch brings their tokens, and a combine takes the results back. So what a
rank sends in the combine is what it received. Where that differs between ranks, and the time between the two
all-to-alls follows it, the cause is the router and not the device. The tokens have to be computed somewhere, so the
gain is that of giving every rank the mean.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind, Load
from rankwise.core.arrays import Floats, Ints, Mask, argmax_by, changes, max_by, ordinals, row_numbers, sum_by, take
from rankwise.core.collectives import Kind
from rankwise.core.text import capitalised, numbered, percent
from rankwise.traces.families import Family, family_of

# How far above the mean the busiest rank's load must be. Loads that are read from times alone hold noise as well.
_UNEVEN, _UNEVEN_BY_TIME = 0.03, 0.1
_BEYOND_JITTER = 5  # times the mean deviation of the stretches without experts
_TIME_FOLLOWS_LOAD = 0.5  # the least correlation
_SAME_RANKS = 0.6  # the share of the busiest rank's excess that one rank has on average, if it is always that one
_NEAR_THE_BUSIEST = 0.4
_STEEPEST = 1.25  # time grows at most this much faster than the load
_COUNTS_ONLY = 1 / 16  # an all-to-all this much smaller than the step's largest carries counts or weights, not tokens
_LIKE_ITS_OWN_TOKENS = 0.01

_ADVICE = (
    "The router is at fault, not the hardware. Balance the experts' load with an auxiliary loss, a routing bias or a "
    "capacity factor, or place the busy experts on different ranks."
)
_ADVICE_WITHOUT_TRAINING = (
    "The router is at fault, not the hardware. Place the busy experts on different ranks, or keep copies of them on "
    "several."
)
_BY_TIME = Caveat(Confidence.MEDIUM, "The traces give no sizes or shapes, so the load is read from the experts' time.")


class _Passes(NamedTuple):
    """One item for each rank's stretch between two all-to-alls of one group."""

    combine: Ints  # the share that ends it
    company: Ints  # the same for the members of that collective
    cell: Ints
    first_slot: Ints
    last_slot: Ints

    def of_nodes(self, ledger: Ledger, nodes: Ints) -> Ints:
        """The pass that each node is in, or -1."""
        cell, slot = ledger.node_cell[nodes], ledger.job.nodes.slot[nodes]
        stride = int(ledger.job.nodes.slot.max()) + 1
        found = np.searchsorted(self.cell * stride + self.last_slot, cell * stride + slot)
        found[found == len(self.cell)] = -1
        return np.where((take(self.cell, found, -2) == cell) & (take(self.first_slot, found, 0) <= slot), found, -1)

    def mean(self, values: Floats) -> Floats:
        """By pass: the mean over its company."""
        return (sum_by(self.company, values, 0) / np.bincount(self.company))[self.company]

    def relative(self, values: Floats) -> Floats:
        """By pass: how far it is above its company's mean, as a share of that."""
        mean = self.mean(values)
        return np.where(mean > 0, values / mean.clip(1e-9) - 1, 0)


class _Routing(NamedTuple):
    """By pass. The load, the weight and what it takes longer are 0 for one that runs no experts."""

    time: Floats
    load: Floats  # how far it is above its company's mean, as a share of that
    weight: Floats  # its company's mean time
    longer: Floats  # than that mean
    is_expert: Mask
    by_time: bool  # the loads are read from times alone
    jitter: float  # the mean deviation of the stretches with attention, which have no experts


def find_uneven_routing(ledger: Ledger) -> Iterator[Suspect]:
    if not ledger.comparable or (passes := _between_all_to_alls(ledger)) is None:
        return
    routing = _routing(ledger, passes)
    if not routing.weight.any():
        return
    busiest = argmax_by(passes.company, routing.load, int(passes.company.max()) + 1)
    unevenness = float(np.average(routing.load[busiest[passes.company]], weights=routing.weight))
    least = max(_UNEVEN_BY_TIME, _BEYOND_JITTER * routing.jitter) if routing.by_time else _UNEVEN
    if unevenness < least or not _time_follows_load(routing):
        return

    usual_load = _by_rank(ledger, passes, routing, routing.load)
    is_persistent = usual_load.max() > _SAME_RANKS * unevenness
    if is_persistent:
        ranks = ledger.ranks(np.flatnonzero(usual_load > _NEAR_THE_BUSIEST * usual_load.max()))
    else:
        ranks = ledger.ranks(np.unique(passes.cell[busiest[routing.is_expert[busiest]]] // ledger.width))
    savings, loads = _evened(ledger, passes, routing), _loads(ledger, passes, routing)
    yield Suspect(
        kind=FindingKind.STRAGGLER if is_persistent else FindingKind.ROTATING_STRAGGLER,
        ranks=ranks,
        cause=Cause.EXPERTS,
        claim=_hot_ranks_claim(ranks, loads) if is_persistent else _rotating_claim(unevenness, loads),
        advice=_ADVICE if ledger.trains else _ADVICE_WITHOUT_TRAINING,
        evidence=worst_pieces(ledger, savings, 2) + worst_wait(ledger, ranks),
        change=ledger.change(savings),
        blames=True,
        explains=savings,
        loads=loads,
        caveats=(_BY_TIME,) if routing.by_time else (),
        sporadic=not is_persistent,
    )


def _routing(ledger: Ledger, passes: _Passes) -> _Routing:
    job, pieces = ledger.job, ledger.pieces(Cause.COMPUTE)
    inside = passes.of_nodes(ledger, job.pieces.node[pieces])
    time = sum_by(inside[inside >= 0], ledger.left[pieces[inside >= 0]], len(passes.cell))
    attends = job.having(lambda label: label.is_event and family_of(label.name) is Family.ATTENTION)[pieces]
    is_dense = passes.mean(np.bincount(inside[attends & (inside >= 0)], minlength=len(time)).astype(float)) > 0
    load, by_time = _relative_load(ledger, passes, time, pieces[(inside < 0) | is_dense[inside]])
    is_expert = ~is_dense & ~_follows_own_tokens(ledger, passes, load) & (passes.mean(np.abs(load)) > 0)
    return _Routing(
        time=time,
        load=np.where(is_expert, load, 0),
        weight=np.where(is_expert, passes.mean(time), 0),
        longer=np.where(is_expert, time - passes.mean(time), 0),
        is_expert=is_expert,
        by_time=by_time,
        jitter=float(np.abs(passes.relative(time))[is_dense].mean()) if is_dense.any() else 0.0,
    )


def _time_follows_load(routing: _Routing) -> bool:
    expected = routing.load * routing.weight
    norms = np.sqrt((routing.longer**2).sum() * (expected**2).sum())
    return bool((routing.longer * expected).sum() > _TIME_FOLLOWS_LOAD * norms)


def _evened(ledger: Ledger, passes: _Passes, routing: _Routing) -> Savings:
    """Part of an expert's time does not depend on its tokens, so the rest is fitted, for each place in the step."""
    place = ordinals(passes.cell)
    slope = sum_by(place, routing.longer * routing.load, 0) / sum_by(place, routing.load**2, 0).clip(1e-9)
    saved = np.minimum(np.clip(slope[place], 0, _STEEPEST * routing.weight) * routing.load, routing.time)
    pieces = ledger.pieces(Cause.COMPUTE)
    inside = passes.of_nodes(ledger, ledger.job.pieces.node[pieces])
    chosen = pieces[inside >= 0]
    return Savings(chosen, ledger.left[chosen] * (saved / routing.time.clip(1))[inside[inside >= 0]])


def _by_rank(ledger: Ledger, passes: _Passes, routing: _Routing, values: Floats) -> Floats:
    """The mean over each rank's passes, by their weight."""
    row, count = passes.cell // ledger.width, len(ledger.job.ranks)
    return sum_by(row, values * routing.weight, count) / sum_by(row, routing.weight, count).clip(1e-9)


def _loads(ledger: Ledger, passes: _Passes, routing: _Routing) -> tuple[Load, ...]:
    shares = _by_rank(ledger, passes, routing, (1 + routing.load) / np.bincount(passes.company)[passes.company])
    counts = _by_rank(ledger, passes, routing, np.where(routing.is_expert, _tokens(ledger, passes), 0))
    return tuple(
        Load(rank, tokens=None if np.isnan(count) else round(count), share=round(share, 4))
        for rank, count, share in zip(ledger.job.ranks, counts.tolist(), shares.tolist(), strict=True)
        if share
    )


def _between_all_to_alls(ledger: Ledger) -> _Passes | None:
    job, parts = ledger.job, ledger.job.parts
    wanted = (job.of_kind(Kind.ALL_TO_ALL) & job.collectives.matched)[parts.collective]
    own = np.flatnonzero(wanted & (ledger.node_cell[parts.node] >= 0))
    cell, slot = ledger.node_cell[parts.node[own]], job.nodes.slot[parts.node[own]]
    order = np.lexsort((slot, cell))
    own, cell, slot = own[order], cell[order], slot[order]
    closes = np.flatnonzero(~changes(cell) & ~changes(job.collectives.group[parts.collective[own]]))
    closes = closes[ledger.has_all_kernels.ravel()[cell[closes]]]
    if not len(closes):
        return None
    company = row_numbers(parts.collective[own[closes]])
    return _Passes(own[closes], company, cell[closes], first_slot=slot[closes - 1] + 1, last_slot=slot[closes])


def _tokens(ledger: Ledger, passes: _Passes) -> Floats:
    """By pass: the rows that its combine sends or, failing that, those of its matrix products. NaN if unknown."""
    job, pieces = ledger.job, ledger.job.tuning.product_pieces
    inside = passes.of_nodes(ledger, pieces.node.astype(np.int64))
    # A forward product has a row for each token. Several experts on one rank each have a product of their own.
    shapes = [product.shapes for product in job.tuning.products]
    rows = np.array([np.prod(each[0][:-1]) if each else 0 for each in shapes], np.int64)[pieces.label]
    width = np.array([each[1][-1] if len(each) > 1 else 0 for each in shapes], np.int64)[pieces.label]
    known = inside >= 0
    first = argmax_by(inside[known], -pieces.at[known], len(passes.cell))
    like_first = known & (width == take(take(width[known], first, -1), inside, -1))
    from_shapes = sum_by(inside[like_first], (rows * pieces.calls)[like_first], len(passes.cell))
    from_sizes = job.parts.input_rows[passes.combine]
    return np.where(np.isnan(from_sizes), np.where(first >= 0, from_shapes, np.nan), from_sizes)


def _relative_load(ledger: Ledger, passes: _Passes, time: Floats, other_pieces: Ints) -> tuple[Floats, bool]:
    """By pass, from the best measure that the traces have, and whether that is only its time."""
    job, pieces = ledger.job, ledger.job.tuning.product_pieces
    inside = passes.of_nodes(ledger, pieces.node.astype(np.int64))
    flops = np.array([product.arithmetic.flops for product in job.tuning.products], float)[pieces.label] * pieces.calls
    by_sizes = passes.relative(np.nan_to_num(job.parts.input_bytes[passes.combine]))
    by_shapes = passes.relative(sum_by(inside[inside >= 0], flops[inside >= 0], len(time)))
    if by_sizes.any() or by_shapes.any():
        return by_sizes if by_sizes.any() else by_shapes, False
    if not job.has_device or (inside >= 0).any() or not np.isnan(job.parts.input_bytes[passes.combine]).all():
        return np.zeros(len(time)), False
    # A slow device is as slow in the products outside its experts.
    products = other_pieces[job.having(lambda label: family_of(label.name) is Family.GEMM)[other_pieces]]
    gauge = products if len(products) else other_pieces
    slowness = 1 + passes.relative(ledger.totals(gauge, ledger.left[gauge]).ravel()[passes.cell])
    return passes.relative(time / slowness.clip(0.01)), True


def _follows_own_tokens(ledger: Ledger, passes: _Passes, load: Floats) -> Mask:
    """A stretch whose load is that of the step's first dispatch works on the rank's own batch, not on routed tokens."""
    parts = ledger.job.parts
    own = np.flatnonzero(ledger.job.of_kind(Kind.ALL_TO_ALL)[parts.collective] & (ledger.node_cell[parts.node] >= 0))
    cell, size = ledger.node_cell[parts.node[own]], np.nan_to_num(parts.input_bytes[own])
    carries_tokens = size >= _COUNTS_ONLY * max_by(cell, size.astype(np.int64), ledger.present.size)[cell]
    first = argmax_by(cell[carries_tokens], -parts.called[own[carries_tokens]], ledger.present.size)
    own_load = passes.relative(np.append(size[carries_tokens], 0)[first][passes.cell])
    return passes.mean(np.abs(load - own_load)) < _LIKE_ITS_OWN_TOKENS


def _hot_ranks_claim(ranks: list[int], loads: tuple[Load, ...]) -> str:
    hot, rest = [each for each in loads if each.rank in ranks], [each for each in loads if each.rank not in ranks]
    own_share, usual_share = (percent(float(np.mean([each.share for each in side]))) for side in (hot, rest))
    subject = capitalised(f"the experts on {numbered('rank', ranks)}")
    if any(each.tokens is None for each in loads):
        return f"{subject} are sent more tokens: {own_share} of their group's, against {usual_share} for a peer."
    own, usual = (np.mean([each.tokens or 0 for each in side]) for side in (hot, rest))
    amounts = f"{own:,.0f} in a dispatch ({own_share} of their group's), against {usual:,.0f} for a peer"
    return f"{subject} are sent more tokens: {amounts}."


def _rotating_claim(unevenness: float, loads: tuple[Load, ...]) -> str:
    counted = all(each.tokens is not None for each in loads)
    mean = f" of {np.mean([each.tokens or 0 for each in loads]):,.0f}" if counted else ""
    return (
        "Routing is uneven, so a different rank's experts are late each time: in a dispatch, the busiest are sent "
        f"{percent(unevenness)} more tokens than the mean{mean}."
    )
