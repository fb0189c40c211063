"""Compiles a kernel for its dtypes, and runs its tasks on as many threads as torch uses."""

import ctypes
import struct
import threading
import zlib
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import cfunc

from rankwise.core.threads import openmp
from rankwise.kernels.common import KernelError
from rankwise.kernels.cpu import instructions, tiles, vectors

# Takes a `like` for each dtype, and returns a function of a pointer to its arguments.
Kernel = Callable[..., Callable[[Any], None]]
_LIKE = {
    torch.float32: np.float32(0),
    torch.float64: np.float64(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
}
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PER_THREAD = 1 << 15  # elements; waking a thread for fewer costs more than it saves
# Numba's cache watches only a kernel's own file.
_STAMP = zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in (instructions, tiles, vectors)))


@cache
def _compiled(kernel: Kernel, dtypes: tuple[torch.dtype, ...]) -> tuple[Any, Any]:
    """The function to call, and Numba's object, which keeps its code alive."""
    function = kernel(*(_LIKE[each] for each in dtypes))
    function.__qualname__ = "_".join([kernel.__name__, *(str(each)[6:] for each in dtypes), str(_STAMP)])
    options = {"error_model": "numpy", "_nrt": False}
    try:
        compiled = cfunc("void(CPointer(int64))", cache=True, **options)(function)
    except (RuntimeError, OSError):  # there is nowhere to keep it
        compiled = cfunc("void(CPointer(int64))", **options)(function)
    return _FUNCTION(compiled.address), compiled


def launch(kernel: Kernel, dtypes: tuple[torch.dtype, ...], tasks: int, elements: int, *arguments: Any) -> None:
    """A tensor is passed as its address, None as 0, and a float as its bits."""
    function, _ = _compiled(kernel, dtypes)
    words = array("q", [tasks, *[value if type(value) is int else _word(value) for value in arguments]])
    first = words.buffer_info()[0] + words.itemsize
    threads = min(torch.get_num_threads(), tasks, elements // _PER_THREAD)
    if threads <= 1:
        function(first)
    elif parallel := openmp("GOMP_parallel"):
        # A second pool would fight torch's, whose threads spin after each operator. A smaller team would end some.
        parallel(function, ctypes.c_void_p(first), torch.get_num_threads(), 0)
    else:
        team = [threading.Thread(target=function, args=(first,)) for _ in range(threads - 1)]
        try:
            for each in team:
                each.start()
            function(first)
        finally:
            for each in filter(threading.Thread.is_alive, team):
                each.join()


def _word(argument: Any) -> int:
    if isinstance(argument, torch.Tensor):
        address = argument.data_ptr()
        # Freed memory has the address 0, so only the view's offset is left. That is quicker to ask than the storage.
        if address < 1 << 32 and argument.numel() and not argument.untyped_storage().nbytes():
            raise KernelError(
                "A tensor's memory has been freed, as FSDP does between uses. Pass one that holds its data."
            )
        return address
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else argument or 0
