"""State that each rank has a version of its own of."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

RANK_COUNT = "ranks"


@dataclass(eq=False)
class PerRank:
    """Each rank saves its own `value`, and gets that back. It loads only onto as many ranks as saved it.

    The value is anything that a state may hold, or a random generator of PyTorch, NumPy or Python. Those, tensors,
    dicts and objects with `state_dict` are filled in place. Read any other value from `value` after the load.
    """

    value: Any


class OwnPart:
    """One rank's view of a PerRank, as an object with a state."""

    def __init__(self, whole: PerRank, rank: int, rank_count: int) -> None:
        self._whole, self._key, self.rank_count = whole, f"rank{rank}", rank_count

    def state_dict(self) -> dict[str, Any]:
        value = self._whole.value
        if isinstance(value, torch.Generator):
            value = value.get_state()
        elif isinstance(value, np.random.Generator):
            value = value.bit_generator.state
        elif isinstance(value, np.random.RandomState) or value is np.random:
            value = value.get_state()
        elif isinstance(value, random.Random) or value is random:
            value = value.getstate()
        return {RANK_COUNT: self.rank_count, self._key: value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        value, loaded = self._whole.value, state[self._key]
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = loaded
        elif isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
            value.set_state(loaded)
        elif isinstance(value, random.Random) or value is random:
            value.setstate(loaded)
        else:
            self._whole.value = loaded
