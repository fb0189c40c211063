"""Uneven routing in a mixture of experts.

The experts run between two all-to-alls: a dispatch brings their tokens, and a combine takes the results back. So what a
rank sends in the combine is what it received. Where that differs between ranks, and the time between the two
all-to-alls follows it, the cause is the router and not the device. The tokens have to be computed somewhere, so the
gain is that of giving every rank the mean.

A pass is one rank's stretch between two all-to-alls of one group. It is compared with its peers: the passes of the
other ranks that the same all-to-all ends.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind, Load
from rankwise.core.arrays import (
    Floats,
    Ints,
    Mask,
    argmax_by,
    changes,
    gathered,
    index_type,
    max_by,
    ordinals,
    row_numbers,
    sum_by,
    take,
)
from rankwise.core.collectives import Kind
from rankwise.core.long_arrays import fill_blocks
from rankwise.core.text import capitalised, numbered, percent
from rankwise.traces.families import Family, family_of

# How far above the mean the busiest rank's load must be. Loads that are read from times alone hold noise as well.
_UNEVEN = 0.03
_UNEVEN_BY_TIME = 0.1
_BEYOND_JITTER = 5  # times the mean deviation of the stretches without experts
_TIME_FOLLOWS_LOAD = 0.5  # the least correlation
_SAME_RANKS = 0.6  # the share of the busiest rank's excess that one rank has on average, if it is always that one
_NEAR_THE_BUSIEST = 0.4  # a rank is named if it has this share of the busiest rank's usual excess
_STEEPEST = 1.25  # time grows at most this much faster than the load
_COUNTS_ONLY = 1 / 16  # an all-to-all this much smaller than the step's largest carries counts or weights, not tokens
_LIKE_ITS_OWN_TOKENS = 0.01  # two relative loads this close are the same load
_LEAST_SLOWNESS = 0.01  # keeps a rank with no other work from dividing by 0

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

    combine: Ints  # the part that ends it
    peer_set: Ints  # numbered from 0, and the same for the passes that one collective ends
    cell: Ints
    first_slot: Ints
    last_slot: Ints

    def of_nodes(self, ledger: Ledger, nodes: Ints) -> Ints:
        """The pass that each node is in, or -1."""
        # Passes are sorted by cell and then slot. So the only one that can hold a node is the first to end after it.
        stride, in_pass = ledger.job.slots, np.empty(len(nodes), index_type(len(self.cell)))
        ends = self.cell.astype(np.int64) * stride + self.last_slot

        def fill(block: slice) -> None:
            cell, slot = ledger.node_cell.take(nodes[block]), ledger.job.nodes.slot.take(nodes[block])
            found = np.searchsorted(ends, cell.astype(np.int64) * stride + slot).clip(max=len(ends) - 1)
            is_inside = (self.cell.take(found) == cell) & (self.first_slot.take(found) <= slot)
            in_pass[block] = np.where(is_inside & (slot <= self.last_slot.take(found)), found, -1)

        fill_blocks(len(nodes), fill)
        return in_pass

    def total(self, in_pass: Ints, values: Floats | Ints | Mask) -> Floats:
        """By pass: the sum of the values that are in it. `in_pass` is as `of_nodes` gives it."""
        return sum_by(in_pass + 1, values, len(self.cell) + 1)[1:]

    def mean(self, values: Floats) -> Floats:
        """By pass: the mean over it and its peers."""
        return (sum_by(self.peer_set, values, 0) / np.bincount(self.peer_set))[self.peer_set]

    def relative(self, values: Floats) -> Floats:
        """By pass: how far it is above that mean, as a share of it."""
        mean = self.mean(values)
        return np.where(mean > 0, values / mean.clip(1e-9) - 1, 0)


class _Routing(NamedTuple):
    """By pass. The load, the weight and the excess are 0 for one that runs no experts."""

    time: Floats
    load: Floats  # how far its tokens are above the mean among its peers, as a share of that
    weight: Floats  # the mean time among its peers
    excess: Floats  # its time beyond that mean
    is_expert: Mask
    by_time: bool  # the loads are read from times alone
    jitter: float  # the mean deviation of the stretches with attention, which have no experts


def find_uneven_routing(ledger: Ledger) -> Iterator[Suspect]:
    passes = _between_all_to_alls(ledger) if ledger.comparable else None
    if passes is None:
        return
    routing = _routing(ledger, passes)
    if not routing.weight.any():
        return
    busiest = argmax_by(passes.peer_set, routing.load, int(passes.peer_set.max()) + 1)
    unevenness = float(np.average(routing.load[busiest[passes.peer_set]], weights=routing.weight))
    least = max(_UNEVEN_BY_TIME, _BEYOND_JITTER * routing.jitter) if routing.by_time else _UNEVEN
    if unevenness < least or not _time_follows_load(routing):
        return

    usual_load = _by_rank(ledger, passes, routing, routing.load)
    is_persistent = usual_load.max() > _SAME_RANKS * unevenness
    if is_persistent:
        ranks = ledger.ranks(np.flatnonzero(usual_load > _NEAR_THE_BUSIEST * usual_load.max()))
    else:
        busiest_experts = busiest[routing.is_expert[busiest]]
        ranks = ledger.ranks(np.unique(passes.cell[busiest_experts] // ledger.width))
    savings, loads = _evened(ledger, passes, routing), _loads(ledger, passes, routing)
    yield Suspect(
        kind=FindingKind.STRAGGLER if is_persistent else FindingKind.ROTATING_STRAGGLER,
        ranks=ranks,
        cause=Cause.EXPERTS,
        claim=_hot_ranks_claim(ranks, loads) if is_persistent else _rotating_claim(unevenness, loads),
        advice=_ADVICE if ledger.trains else _ADVICE_WITHOUT_TRAINING,
        evidence=worst_pieces(ledger, savings, most=2) + worst_wait(ledger, ranks),
        change=ledger.change(savings),
        blames=True,
        explains=savings,
        loads=loads,
        caveats=(_BY_TIME,) if routing.by_time else (),
        sporadic=not is_persistent,
    )


def _routing(ledger: Ledger, passes: _Passes) -> _Routing:
    job, pieces = ledger.job, ledger.pieces(Cause.COMPUTE)
    in_pass = passes.of_nodes(ledger, gathered(job.pieces.node, pieces))
    time = passes.total(in_pass, ledger.left(pieces))
    # The stretch from a combine to the next dispatch is a pass too. It runs attention, and no experts.
    is_attention = job.pieces_where(lambda label: label.is_event and family_of(label.name) is Family.ATTENTION)[pieces]
    is_dense = passes.mean(passes.total(in_pass, is_attention)) > 0
    outside_experts = pieces[(in_pass < 0) | is_dense[in_pass]]
    load, by_time = _relative_load(ledger, passes, time, outside_experts)
    is_expert = ~is_dense & ~_follows_own_tokens(ledger, passes, load) & (passes.mean(np.abs(load)) > 0)
    return _Routing(
        time=time,
        load=np.where(is_expert, load, 0),
        weight=np.where(is_expert, passes.mean(time), 0),
        excess=np.where(is_expert, time - passes.mean(time), 0),
        is_expert=is_expert,
        by_time=by_time,
        jitter=float(np.abs(passes.relative(time))[is_dense].mean()) if is_dense.any() else 0.0,
    )


def _time_follows_load(routing: _Routing) -> bool:
    """Whether the passes' excess time correlates with the excess that their loads would explain."""
    expected = routing.load * routing.weight
    norms = np.sqrt((routing.excess**2).sum() * (expected**2).sum())
    return bool((routing.excess * expected).sum() > _TIME_FOLLOWS_LOAD * norms)


def _evened(ledger: Ledger, passes: _Passes, routing: _Routing) -> Savings:
    """Part of an expert's time does not depend on its tokens, so the rest is fitted, for each place in the step."""
    place = ordinals(passes.cell)
    # The least-squares slope of excess time against load, through the origin.
    slope = sum_by(place, routing.excess * routing.load, 0) / sum_by(place, routing.load**2, 0).clip(1e-9)
    saved_ns = np.minimum(np.clip(slope[place], 0, _STEEPEST * routing.weight) * routing.load, routing.time)
    saved_share = saved_ns / routing.time.clip(1)
    pieces = ledger.pieces(Cause.COMPUTE)
    in_pass = passes.of_nodes(ledger, ledger.job.pieces.node[pieces])
    inside = in_pass >= 0
    return Savings(pieces[inside], ledger.left(pieces[inside]) * saved_share[in_pass[inside]])


def _by_rank(ledger: Ledger, passes: _Passes, routing: _Routing, values: Floats) -> Floats:
    """The mean over each rank's passes, by their weight."""
    row, count = passes.cell // ledger.width, len(ledger.job.ranks)
    return sum_by(row, values * routing.weight, count) / sum_by(row, routing.weight, count).clip(1e-9)


def _loads(ledger: Ledger, passes: _Passes, routing: _Routing) -> tuple[Load, ...]:
    group_size = np.bincount(passes.peer_set)[passes.peer_set]
    shares = _by_rank(ledger, passes, routing, (1 + routing.load) / group_size)
    counts = _by_rank(ledger, passes, routing, np.where(routing.is_expert, _tokens(ledger, passes), 0))
    return tuple(
        Load(rank, tokens=None if np.isnan(count) else round(count), share=round(share, 4))
        for rank, count, share in zip(ledger.job.ranks, counts.tolist(), shares.tolist(), strict=True)
        if share
    )


def _between_all_to_alls(ledger: Ledger) -> _Passes | None:
    job, parts = ledger.job, ledger.job.parts
    wanted = (job.of_kind(Kind.ALL_TO_ALL) & job.collectives.matched)[parts.collective]
    part = np.flatnonzero(wanted & (ledger.node_cell[parts.node] >= 0))
    cell, slot = ledger.node_cell[parts.node[part]], job.nodes.slot[parts.node[part]]
    order = np.lexsort((slot, cell))
    part, cell, slot = part[order], cell[order], slot[order]
    # An all-to-all ends a pass if the one before it is in the same cell and group.
    group = job.collectives.group[parts.collective[part]]
    ends = np.flatnonzero(~changes(cell) & ~changes(group))
    ends = ends[ledger.has_all_kernels.ravel()[cell[ends]]]
    if not len(ends):
        return None
    return _Passes(
        combine=part[ends],
        peer_set=row_numbers(parts.collective[part[ends]]),
        cell=cell[ends],
        first_slot=slot[ends - 1] + 1,
        last_slot=slot[ends],
    )


def _tokens(ledger: Ledger, passes: _Passes) -> Floats:
    """By pass: the rows that its combine sends or, failing that, those of its matrix products. NaN if unknown."""
    from_sizes = ledger.job.parts.input_rows[passes.combine]
    return np.where(np.isnan(from_sizes), _tokens_from_shapes(ledger, passes), from_sizes)


def _tokens_from_shapes(ledger: Ledger, passes: _Passes) -> Floats:
    """A forward product has a row for each token.

    Several experts on one rank each have a product of their own. So every product that is as wide as the first one of
    its pass is counted.
    """
    products, pieces = ledger.job.kernel_shapes.products, ledger.job.kernel_shapes.product_pieces
    in_pass = passes.of_nodes(ledger, pieces.node.astype(np.int64))
    inside = in_pass >= 0
    operands = [product.shapes for product in products]
    rows = np.array([np.prod(shapes[0][:-1]) if shapes else 0 for shapes in operands], np.int64)[pieces.label]
    width = np.array([shapes[1][-1] if len(shapes) > 1 else 0 for shapes in operands], np.int64)[pieces.label]
    first_product = argmax_by(in_pass[inside], -pieces.at[inside], len(passes.cell))
    first_width = take(width[inside], first_product, -1)
    like_the_first = inside & (width == take(first_width, in_pass, -1))
    tokens = sum_by(in_pass[like_the_first], (rows * pieces.calls)[like_the_first], len(passes.cell))
    return np.where(first_product >= 0, tokens, np.nan)


def _relative_load(ledger: Ledger, passes: _Passes, time: Floats, outside_experts: Ints) -> tuple[Floats, bool]:
    """By pass, from the best measure that the traces have, and whether that is only its time."""
    job, pieces = ledger.job, ledger.job.kernel_shapes.product_pieces
    sent_bytes = job.parts.input_bytes[passes.combine]
    by_sizes = passes.relative(np.nan_to_num(sent_bytes))
    if by_sizes.any():
        return by_sizes, False
    in_pass = passes.of_nodes(ledger, pieces.node.astype(np.int64))
    flops = (
        np.array([product.arithmetic.flops for product in job.kernel_shapes.products], float)[pieces.label]
        * pieces.calls
    )
    by_shapes = passes.relative(passes.total(in_pass, flops))
    if by_shapes.any():
        return by_shapes, False
    has_shapes_or_sizes = (in_pass >= 0).any() or not np.isnan(sent_bytes).all()
    if has_shapes_or_sizes or not job.has_device:
        return np.zeros(len(time)), False
    # A slow device is as slow in the products outside its experts.
    gemms = outside_experts[job.pieces_where(lambda label: family_of(label.name) is Family.GEMM)[outside_experts]]
    gauge = gemms if len(gemms) else outside_experts
    slowness = 1 + passes.relative(ledger.left_in(gauge).ravel()[passes.cell])
    return passes.relative(time / slowness.clip(_LEAST_SLOWNESS)), True


def _follows_own_tokens(ledger: Ledger, passes: _Passes, load: Floats) -> Mask:
    """A stretch whose load is that of the step's first dispatch works on the rank's own batch, not on routed tokens."""
    parts, cell_count = ledger.job.parts, ledger.present.size
    part = np.flatnonzero(ledger.job.of_kind(Kind.ALL_TO_ALL)[parts.collective] & (ledger.node_cell[parts.node] >= 0))
    cell = ledger.node_cell[parts.node[part]]
    size_bytes = np.nan_to_num(parts.input_bytes[part])
    carries_tokens = size_bytes >= _COUNTS_ONLY * max_by(cell, size_bytes.astype(np.int64), cell_count)[cell]
    first_dispatch = argmax_by(cell[carries_tokens], -parts.called[part[carries_tokens]], cell_count)
    batch_bytes = np.append(size_bytes[carries_tokens], 0)[first_dispatch]  # by cell, and 0 where there is none
    batch_load = passes.relative(batch_bytes[passes.cell])
    return passes.mean(np.abs(load - batch_load)) < _LIKE_ITS_OWN_TOKENS


def _hot_ranks_claim(ranks: list[int], loads: tuple[Load, ...]) -> str:
    hot = [load for load in loads if load.rank in ranks]
    rest = [load for load in loads if load.rank not in ranks]
    hot_share = percent(float(np.mean([load.share for load in hot])))
    usual_share = percent(float(np.mean([load.share for load in rest])))
    subject = capitalised(f"the experts on {numbered('rank', ranks)}")
    if any(load.tokens is None for load in loads):
        return f"{subject} are sent more tokens: {hot_share} of their group's, against {usual_share} for a peer."
    return (
        f"{subject} are sent more tokens: {_mean_tokens(hot)} in a dispatch ({hot_share} of their group's), against "
        f"{_mean_tokens(rest)} for a peer."
    )


def _mean_tokens(loads: Sequence[Load]) -> str:
    return f"{np.mean([load.tokens or 0 for load in loads]):,.0f}"


def _rotating_claim(unevenness: float, loads: tuple[Load, ...]) -> str:
    counted = all(load.tokens is not None for load in loads)
    mean = f" of {_mean_tokens(loads)}" if counted else ""
    return (
        "Routing is uneven, so a different rank's experts are late each time: in a dispatch, the busiest are sent "
        f"{percent(unevenness)} more tokens than the mean{mean}."
    )
