"""Arguments to try an operator on, made from its schema."""

import random
from collections.abc import Iterator
from typing import Any

import torch

from rankwise.parallel.internals import Op, name_of, schema_of, takes_numbers_as_tensors

_SCALARS = (-2.0, 0.0, 0.5, 3.0, 1.0, 2.0, -0.25, 25.0)
_SHAPES = ((4, 5), (4, 5), (5,), (4, 1))
_MASKS = ("condition", "mask")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def samples(op: Op, count: int, seed: int) -> Iterator[Arguments]:
    """The first has the defaults. Some put a number where a tensor may go, on either side."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    arguments = schema_of(op).arguments
    lists = name_of(op).startswith("_foreach_")
    scalars = [draw.sample(_SCALARS, len(_SCALARS)) for _ in arguments]
    tensors = [at for at, each in enumerate(arguments) if str(each.type) == "Tensor" and not each.is_out]

    def tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = 2 * torch.randn(shape, dtype=torch.float64, generator=generator)
        return values > 0 if name in _MASKS else values

    def value(at: int, turn: int) -> Any:
        own, scalar = arguments[at], scalars[at][turn % len(_SCALARS)]
        kind = str(own.type).removeprefix("Optional[").removesuffix("]" * str(own.type).startswith("Optional"))
        if kind == "Tensor":
            if own.name == "scalars":
                return torch.tensor([scalar], dtype=torch.float64)
            whole = at == 0 or own.is_out or arguments[-1].is_out
            return tensor(own.name, () if own.name == "value" or lists else _SHAPES[0 if whole else turn % 4])
        if kind.startswith("List[") and kind[5:-1] in ("Tensor", "number"):
            return [tensor(own.name, _SHAPES[0]) if "Tensor" in kind else scalar]
        if kind in ("number", "float") and (turn or own.default_value is None):
            return scalar
        if own.has_default_value():
            return draw.choice((-1, 0, 1)) if kind == "int" and turn and own.default_value == 0 else own.default_value
        return {"bool": bool(turn % 2), "int": turn % 3}.get(kind)

    for turn in range(count):
        values = [value(at, turn) for at in range(len(arguments))]
        for number in (None, *tensors[:2]) if len(tensors) > 1 and takes_numbers_as_tensors(op) else (None,):
            own = [scalars[at][turn % len(_SCALARS)] if at == number else each for at, each in enumerate(values)]
            pairs = list(zip(arguments, own, strict=True))
            given = [(spec, each) for spec, each in pairs if not spec.kwarg_only]
            while given[-1][0].has_default_value() and repr(given[-1][1]) == repr(given[-1][0].default_value):
                given.pop()
            keywords = {spec.name: each for spec, each in pairs if spec.kwarg_only and each is not None}
            yield tuple(each for _, each in given), keywords
