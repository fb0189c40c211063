"""From what each rank has to what each writes. It refuses gaps, overlaps and disagreements."""

from collections import defaultdict
from typing import NamedTuple

import torch

from rankwise.checkpoint.boxes import Box, flaw
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.index import Item, Path
from rankwise.core.text import listing, numbered

_WORTH_SHARING = 1 << 18  # elements; the first rank writes a smaller copy, so that few ranks need a file
Piece = tuple[str, Box]


class Offer(NamedTuple):
    path: Path
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    boxes: list[Box]
    has_offsets: bool = False  # that the user gave
    may_differ: bool = False  # the first rank's copy counts
    shard: tuple[int, int] | None = None  # which of how many, where the rows follow those of the earlier shards


class SavePlan(NamedTuple):
    items: dict[str, Item]
    to_write: list[list[Piece]]  # by rank
    to_compare: list[list[Piece]]  # by rank: those that other ranks have too
    with_offsets: set[str]


def plan(offers: list[dict[str, Offer]]) -> SavePlan:
    by_name: dict[str, dict[int, Offer]] = defaultdict(dict)
    for rank, own in enumerate(offers):
        for name, offer in own.items():
            by_name[name][rank] = offer
    found, loads = SavePlan({}, [[] for _ in offers], [[] for _ in offers], set()), [0] * len(offers)
    for name, holders in by_name.items():
        first, like = next(iter(holders.items()))
        for rank, offer in holders.items():
            if _form(offer) != _form(like):
                raise CheckpointError(
                    f"{name} is {like.dtype} {like.shape} on rank {first}, and {offer.dtype} {offer.shape} on rank "
                    f"{rank}. If those are parts of one tensor, wrap each in UnevenShard, and otherwise in PerRank."
                )
        shape, owners = _stacked(name, holders) if like.shard else (like.shape, _owners(name, holders))
        for box, ranks in owners.items():
            if len(ranks) > 1 and not like.may_differ:
                for rank in ranks:
                    found.to_compare[rank].append((name, box))
            # Copies of a table may order their rows differently, so its ids and its rows come from one rank.
            any_will_do = not like.may_differ and not like.shard and box.elements >= _WORTH_SHARING
            writer = min(ranks, key=loads.__getitem__) if any_will_do else ranks[0]
            found.to_write[writer].append((name, box))
            loads[writer] += box.elements
        found.items[name] = Item(like.path, like.dtype, shape)
        if like.has_offsets:
            found.with_offsets.add(name)
    return found


def check_copies(planned: SavePlan, digests: list[list[bytes]]) -> None:
    """`digests` has one for each piece that each rank was to compare."""
    first: dict[Piece, tuple[int, bytes]] = {}
    differing: dict[str, set[int]] = defaultdict(set)
    for rank, (pieces, own) in enumerate(zip(planned.to_compare, digests, strict=True)):
        for (name, box), digest in zip(pieces, own, strict=True):
            holder, expected = first.setdefault((name, box), (rank, digest))
            if digest != expected and name in planned.with_offsets:
                raise CheckpointError(
                    f"{name}{box} overlaps: {numbered('rank', (holder, rank))} each have it, with different values. "
                    "Correct the offsets, or wrap each rank's tensor in PerRank."
                )
            if digest != expected:
                differing[name] |= {holder, rank}
    if differing:
        raise CheckpointError(
            f"{listing(list(differing), 4)} {'differs' if len(differing) == 1 else 'differ'} between "
            f"{numbered('rank', set().union(*differing.values()))}, so nothing was saved. To keep each rank's, wrap it "
            "in checkpoint.PerRank. If the first rank's is the one that counts, name it in from_first_rank=."
        )


def _form(offer: Offer) -> object:
    """What all ranks must agree on."""
    return (offer.dtype, offer.shape[1:], offer.shard[1]) if offer.shard else (offer.dtype, offer.shape)


def _owners(name: str, holders: dict[int, Offer]) -> dict[Box, list[int]]:
    owners: dict[Box, list[int]] = defaultdict(list)
    for rank, offer in holders.items():
        for box in offer.boxes:
            owners[box].append(rank)
    shape = next(iter(holders.values())).shape
    if found := flaw(list(owners), shape):
        ranks = numbered("rank", (owners[box][0] for box in found[1]))
        fault = (
            f"an overlap: {ranks} each have {name}{found[0]}" if found[1] else f"a gap: no rank has {name}{found[0]}"
        )
        raise CheckpointError(f"The parts of {name}, of shape {shape}, leave {fault}. Correct the offsets or sizes.")
    return owners


def _stacked(name: str, holders: dict[int, Offer]) -> tuple[tuple[int, ...], dict[Box, list[int]]]:
    by_shard: dict[tuple[int, int], list[int]] = defaultdict(list)
    for rank, offer in holders.items():
        by_shard[offer.shard or (0, 1)].append(rank)
    if len(by_shard) < (shards := next(iter(by_shard))[1]):
        raise CheckpointError(
            f"{name} is in {shards} shards, and the ranks that are saving have only {len(by_shard)}. Save on every "
            "rank that shares the table."
        )
    owners, rows = {}, 0
    for _, ranks in sorted(by_shard.items()):
        shape = holders[ranks[0]].shape
        if any(holders[rank].shape != shape for rank in ranks):
            raise CheckpointError(
                f"{name} has different rows on {numbered('rank', ranks)}. If they are shards of one table, give its "
                "module a group. Otherwise wrap it in PerRank."
            )
        owners[Box((rows, *[0] * (len(shape) - 1)), shape)] = ranks
        rows += shape[0]
    return (rows, *shape[1:]), owners
