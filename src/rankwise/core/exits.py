"""Work that must be done when the process ends, and a way to make its failure the process's."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache, wraps
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any, NoReturn

from rankwise.core.errors import RankwiseError

# multiprocessing runs its finalisers from the highest priority to the lowest.
_WORK_PRIORITY, _FAILURE_PRIORITY = 0, -1000
_failed_exit: list[tuple[FrameType, int]] = []  # the outermost frame, and where it was at that call


def at_exit(work: Callable[[], None]) -> Callable[[], None]:
    """If `work` raises a RankwiseError, the exit status is 1. Returns a function that cancels it.

    `atexit` would not do, since multiprocessing's forked children never run it. These finalisers run in those and in a
    main process, and only in the process that asked.
    """

    def run() -> None:
        try:
            work()
        except RankwiseError as error:
            print(f"rankwise: {error}", file=sys.stderr, flush=True)
            _fail_the_process()

    _watch_sys_exit()
    return Finalize(None, run, exitpriority=_WORK_PRIORITY).cancel


def is_failing() -> bool:
    """Whether an exception, or `sys.exit` with an error, is ending the process. For work that runs at the exit."""
    if multiprocessing.parent_process() is not None:
        return is_failure(sys.exception())
    interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules  # these outlive their exceptions
    # The program's frame would have moved on if that SystemExit had been caught.
    exited = any(frame.f_lasti == instruction for frame, instruction in _failed_exit)
    return exited or (hasattr(sys, "last_value") and not interactive)


@cache
def _watch_sys_exit() -> None:
    """Python does not tell its exit handlers the status."""
    original = sys.exit

    @wraps(original)
    def exit(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            *_, (program, _) = traceback.walk_stack(sys._getframe())
            _failed_exit[:] = [(program, program.f_lasti)] if is_failure(SystemExit(status)) else []
        original(status)

    sys.exit = exit


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def _fail_the_process() -> None:
    """Python ignores what an exit handler raises. The status changes last, so that all other clean-up still runs."""
    if multiprocessing.parent_process() is not None:
        Finalize(None, _exit_now, exitpriority=_FAILURE_PRIORITY)
        return
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _exit_now() -> None:
    sys.stdout.flush()
    os._exit(1)
