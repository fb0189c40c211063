"""Imports what only some features need."""

from importlib import import_module
from types import ModuleType

from rankwise.core.errors import RankwiseError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise RankwiseError(f"{purpose} needs {package}. Install it with: pip install 'rankwise[{extra}]'") from None
