"""Imports what only some features need."""

import re
from importlib import import_module
from types import ModuleType

from rankwise.core.errors import RankwiseError

# The oldest releases that have been tested. Recording tries any, and says what it lacks.
OLDEST_TORCH, OLDEST_TORCH_FOR_PARALLEL, OLDEST_TRITON = (2, 8), (2, 11), (3, 6)


def require(module: str, extra: str, purpose: str, oldest: tuple[int, int] | None = None) -> ModuleType:
    try:
        found = import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise RankwiseError(f"{purpose} needs {package}. Install it with: pip install 'rankwise[{extra}]'") from None
    if oldest and tuple(map(int, re.findall(r"\d+", found.__version__)[:2])) < oldest:
        raise RankwiseError(
            f"{purpose} needs {module} {oldest[0]}.{oldest[1]} or later, and this is {found.__version__}. Upgrade it."
        )
    return found
