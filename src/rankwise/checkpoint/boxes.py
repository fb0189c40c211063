"""Rectangular parts of a tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{start + size}' for start, size in zip(*self, strict=True))}]"

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(min(a + m, b + n) - start for a, m, b, n, start in zip(*self, *other, starts, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        return tuple(
            slice(start - base, start - base + size) for start, size, base in zip(*self, outer.offsets, strict=True)
        )

    def slabs(self, most_elements: int, dim: int = 0) -> Iterator["Box"]:
        """In the order of its memory, each one a single run of it."""
        if self.elements <= most_elements:
            yield from [self] * bool(self.elements)
            return
        step = max(most_elements // math.prod(self.sizes[dim + 1 :]), 1)
        for at in range(0, self.sizes[dim], step):
            offsets, sizes = list(self.offsets), list(self.sizes)
            offsets[dim], sizes[dim] = offsets[dim] + at, min(step, sizes[dim] - at)
            yield from Box(tuple(offsets), tuple(sizes)).slabs(most_elements, dim + 1)


def flaw(boxes: Sequence[Box], shape: Sequence[int], found: Box | None = None) -> tuple[Box, list[Box]] | None:
    """The first range that is not covered exactly once, and the boxes that cover it. Boxes lie within the shape."""
    found = found or Box((), ())
    dim = len(found.sizes)
    if not all(shape):
        return None
    if dim == len(shape) or not boxes:
        rest = Box.whole(shape[dim:])
        return None if len(boxes) == 1 else (Box(found.offsets + rest.offsets, found.sizes + rest.sizes), list(boxes))
    starting = defaultdict(list)
    for box in filter(lambda each: each.elements, boxes):
        starting[box.offsets[dim]].append(box)
    edges = sorted({0, shape[dim], *starting, *(box.offsets[dim] + box.sizes[dim] for box in boxes if box.elements)})
    active: list[Box] = []
    for start, end in pairwise(edges):
        active = [box for box in active if box.offsets[dim] + box.sizes[dim] > start] + starting[start]
        if own := flaw(active, shape, Box((*found.offsets, start), (*found.sizes, end - start))):
            return own
    return None
