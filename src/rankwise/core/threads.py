"""The OpenMP and MKL that torch has loaded."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any


@cache
def openmp(name: str) -> Any:
    """A C function of theirs, or None on a build without it. torch must have been imported."""
    with suppress(OSError, AttributeError):
        return getattr(ctypes.CDLL(sys.modules["torch._C"].__file__), name)
    return None
