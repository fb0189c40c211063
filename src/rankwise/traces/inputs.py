"""An operator's recorded inputs."""

from typing import Any, NamedTuple


class Inputs(NamedTuple):
    """One item per argument. A scalar's shape is empty, and a list of tensors has a list of shapes."""

    shapes: tuple[tuple[Any, ...], ...] = ()
    types: tuple[str, ...] = ()
    values: tuple[str, ...] = ()  # as PyTorch prints them; empty for tensors
