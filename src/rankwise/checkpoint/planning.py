"""From what each rank has to what each writes. It refuses gaps, overlaps and disagreements."""

from collections import defaultdict
from typing import NamedTuple

import torch

from rankwise.checkpoint.boxes import Box, flaw
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.index import Item, Path
from rankwise.core.text import listing, numbered

_WORTH_SHARING = 1 << 18  # elements; a smaller copy is the first rank's, as a buffer that differs by rank should be


class Offer(NamedTuple):
    path: Path
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    boxes: dict[Box, bytes]  # each with a fingerprint of its values
    exclusive: bool = False  # copies that differ are an error, and not only worth a warning
    shard: tuple[int, int] | None = None  # which of how many, where the rows follow those of the earlier shards


class Plan(NamedTuple):
    items: dict[str, Item]
    tasks: list[list[tuple[str, Box]]]  # by rank
    warning: str


def plan(offers: list[dict[str, Offer]]) -> Plan:
    by_name: dict[str, dict[int, Offer]] = defaultdict(dict)
    for rank, own in enumerate(offers):
        for name, offer in own.items():
            by_name[name][rank] = offer
    items, tasks, loads, differing = {}, [list[tuple[str, Box]]() for _ in offers], [0] * len(offers), []
    for name, holders in by_name.items():
        first, like = next(iter(holders.items()))
        for rank, offer in holders.items():
            if _form(offer) != _form(like):
                raise CheckpointError(
                    f"{name} is {like.dtype} {like.shape} on rank {first}, and {offer.dtype} {offer.shape} on rank "
                    f"{rank}. If those are parts of one tensor, wrap each in UnevenShard. Otherwise name them by rank."
                )
        shape, owners = _stacked(name, holders) if like.shard else (like.shape, _owners(name, holders))
        for box, ranks in owners.items():
            alike = len({holders[rank].boxes[Box.whole(box.sizes) if like.shard else box] for rank in ranks}) == 1
            if not alike and like.exclusive:
                raise CheckpointError(
                    f"{name}{box} overlaps: {numbered('rank', ranks)} each have it, with different values. Correct the "
                    "offsets, or give each rank's a name of its own."
                )
            differing += [name] * (not alike)
            # Copies of a table may order their rows differently, so its ids and its rows come from one rank.
            shared = alike and not like.shard and box.elements >= _WORTH_SHARING
            rank = min(ranks, key=loads.__getitem__) if shared else ranks[0]
            tasks[rank].append((name, box))
            loads[rank] += box.elements
        items[name] = Item(like.path, like.dtype, shape)
    warning = (
        f"{listing(differing, 4)} differ between ranks, and only the first rank's are saved. To keep each rank's, "
        "name them by rank."
    )
    return Plan(items, tasks, warning if differing else "")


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
                "module a group. Otherwise name them by rank."
            )
        owners[Box((rows, *[0] * (len(shape) - 1)), shape)] = ranks
        rows += shape[0]
    return (rows, *shape[1:]), owners
