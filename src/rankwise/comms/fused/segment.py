"""A group's shared memory: made, proven to be shared, and watched for peers that die."""

import ctypes
import fcntl
import mmap
import os
import platform
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.comms.fused import layout
from rankwise.comms.fused.agreement import AllReduceError, from_all, mismatch
from rankwise.core.text import numbered

_SPINS = 2000


class Segment:
    def __init__(self, descriptor: int, rank: int, ranks: list[int], cores: int) -> None:
        from rankwise.comms.fused.kernel import all_reduce

        self.kernel, self.leads = all_reduce, rank == 0
        self._descriptor, self._ranks = descriptor, ranks
        self._memory = mmap.mmap(descriptor, 0)
        self._words = memoryview(self._memory).cast("q")
        self._scratch = (ctypes.c_float * layout.BLOCK)()
        self._state = state = (ctypes.c_int64 * layout.STATE_WORDS)()
        state[layout.BASE] = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        state[layout.RANK], state[layout.RANKS], state[layout.SCRATCH] = (
            rank,
            len(ranks),
            ctypes.addressof(self._scratch),
        )
        state[layout.SPINS] = _SPINS if cores >= len(ranks) else 0
        self.address = ctypes.addressof(state)
        self.failure: str | None = None
        weakref.finalize(self, os.close, descriptor).atexit = False

    def see_through(self, outcome: int, arguments: tuple[Any, ...], timeout_s: float) -> int:
        """Takes over where the kernel did not finish at once."""
        deadline = time.monotonic() + timeout_s
        while outcome == layout.WAITING:
            trouble, waited_at = self._trouble(self._state[layout.PEER], deadline, timeout_s), tuple(self._state)
            # A peer may have done its part and left since the kernel last looked.
            if (outcome := self.kernel(*arguments)) == layout.WAITING and trouble and waited_at == tuple(self._state):
                raise AllReduceError(f"{trouble} The group cannot be used for it again.")
        return outcome

    def abandon(self, error: BaseException) -> None:
        """This rank is out of step with its peers from now on."""
        self.failure = self.failure or str(error) or type(error).__name__
        self._words[layout.BROKEN // 8] = 1

    def mismatch(self) -> AllReduceError:
        return mismatch(self._of_each(layout.SIGNATURE + (self._state[layout.CHUNKS] - 1) % 2), self._ranks)

    def _of_each(self, word: int) -> list[int]:
        return [self._words[(layout.LINES + peer * layout.LINE_BYTES) // 8 + word] for peer in range(len(self._ranks))]

    def _trouble(self, peer: int, deadline: float, timeout_s: float) -> str | None:
        exited = [
            index for index in range(len(self._ranks)) if index != self._state[layout.RANK] and self._is_dead(index)
        ]
        flags = self._of_each(layout.FLAG)  # after that, so that those who did their part first are not counted
        if dead := [self._ranks[index] for index in exited if flags[index] < flags[self._state[layout.RANK]]]:
            return f"An all-reduce cannot finish, because {numbered('rank', dead)} has exited or died."
        if self._words[layout.BROKEN // 8]:
            return f"An all-reduce was given up by a peer while this rank waited for rank {self._ranks[peer]}."
        if time.monotonic() > deadline:
            return f"An all-reduce timed out after {timeout_s:g} s, waiting for rank {self._ranks[peer]}."
        return None

    def _is_dead(self, peer: int) -> bool:
        """Each rank locks a byte of its own, and the kernel frees that however the process ends."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except OSError:
            return False
        return True


def connect(group: Any) -> Segment | str:
    """A collective. Every rank gets the segment, or every rank the same reason why there is none."""
    rank, ranks = group.rank(), dist.get_process_group_ranks(group)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    reports = from_all((_obstacle(), cores), group)
    if blocked := [(rank, why) for rank, (why, _) in zip(ranks, reports, strict=True) if why]:
        return f"on rank {blocked[0][0]}, {blocked[0][1]}"
    size = layout.header_bytes(len(ranks)) + 2 * layout.side_bytes(len(ranks))
    # Memory with no name cannot be left behind, but ranks in different containers can share only a named file.
    for named in (False, True):
        descriptor, path, token = _create(size, named) if rank == 0 else (None, "", b"")
        try:
            path, token = from_all((path, token), group)[0]
            descriptor = descriptor if rank == 0 else _join(path, token, size)
            joined = descriptor is not None and _lock(descriptor, rank)
            agreed = all(from_all(joined, group))
        finally:
            if rank == 0 and named and path:
                Path(path).unlink(missing_ok=True)
        if descriptor is not None and agreed:
            return Segment(descriptor, rank, ranks, len(set().union(*(own for _, own in reports))))
        if descriptor is not None:
            os.close(descriptor)
    return "the ranks share no memory"


def _obstacle() -> str | None:
    try:
        from llvmlite.binding import get_host_cpu_features

        if platform.machine() == "x86_64" and not get_host_cpu_features().get("f16c"):
            return "the processor cannot convert 16-bit floats"
        import rankwise.comms.fused.kernel  # noqa: F401
    except ImportError:
        return "Numba is missing. Install it with: pip install 'rankwise[comms]'"
    except RuntimeError as error:  # such as no folder for Numba's cache
        return f"the kernel cannot be compiled: {error}"
    return None


def _create(size: int, named: bool) -> tuple[int | None, str, bytes]:
    descriptor, path, token = None, "", os.urandom(16)
    try:
        if named:
            descriptor, path = tempfile.mkstemp(
                prefix="rankwise-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None
            )
        else:
            descriptor = os.memfd_create("rankwise")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        # Written in full, so that a lack of room is an error now and not a bus error later.
        if os.write(descriptor, token.ljust(size, b"\0")) == size:
            return descriptor, path, token
    except (OSError, AttributeError):
        pass
    if descriptor is not None:
        os.close(descriptor)
    return None, path, b""


def _join(path: str, token: bytes, size: int) -> int | None:
    """On another host the path may be some other file's. The token proves that it is not."""
    with suppress(OSError):
        if token and Path(path).is_file() and Path(path).stat().st_size == size:
            descriptor = os.open(path, os.O_RDWR)
            if os.pread(descriptor, len(token), layout.TOKEN) == token:
                return descriptor
            os.close(descriptor)
    return None


def _lock(descriptor: int, rank: int) -> bool:
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        return True
    return False
