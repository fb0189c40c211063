"""Keeps the files of a save that is under way from another save's clean-up, with no lock.

A save announces its token in a marker file before it writes any data, and removes that once it has committed or
failed. A clean-up lists the data files, then the markers, and then reads the metadata. A listed file that neither a
marker nor the metadata claims belongs to a save that can no longer commit, so it is safe to remove. That needs only
that a store shows its writes at once, as file systems and object stores do.
"""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from rankwise.checkpoint import index
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Folder

_DATA = re.compile(rf"(?:[0-9a-f]{{16}}_\d+|__\d+_\d+)\.distcp|{re.escape(index.NAME)}\.[0-9a-f]+\.partial")
_MARKER = re.compile(r"(?P<token>[0-9a-f]{16})\.(?P<machine>[0-9a-f]{16})-(?P<process>\d{1,9})\.saving")
# A save on another machine counts as killed after this long. If it is only slow, it finds its files gone and fails.
_LONGEST_SAVE_S = 3600


class Claim:
    """A save's hold on the files that are named by its token."""

    def __init__(self, folder: Folder) -> None:
        self.token = os.urandom(8).hex()
        self._folder, self._marker = folder, f"{self.token}.{_this_machine()}-{os.getpid()}.saving"
        self.renew()

    def renew(self) -> None:
        self._folder.touch(self._marker)

    def release(self) -> None:
        with suppress(CheckpointError):  # it runs out by itself
            self._folder.remove(self._marker)

    def age_s(self, name: str) -> float:
        """By the store's own clock, which may differ from this machine's."""
        return self._folder.modified_s(self._marker) - self._folder.modified_s(name)


@contextmanager
def claimed(folder: Folder) -> Iterator[Claim]:
    claim = Claim(folder)
    try:
        yield claim
    finally:
        claim.release()


def remove_unclaimed(folder: Folder, own: Claim, committed: tuple[bytes, set[str]] | None = None) -> None:
    """Removes earlier checkpoints' data, and what killed saves have left.

    `committed` is the metadata that the caller has written and the files in it, which spares reading it again.
    """
    data = [name for name in folder.names() if _DATA.fullmatch(name)]
    markers = [marker for name in folder.names() if (marker := _MARKER.fullmatch(name))]
    under_way = set()
    for marker in (marker for marker in markers if marker["token"] != own.token):
        if _is_alive(marker, own):
            under_way.add(marker["token"])
        else:
            folder.remove(marker[0])
    current = committed[1] if committed and index.is_current(folder, committed[0]) else _files_of_checkpoint(folder)
    for name in data:
        in_use = name.partition("_")[0] in under_way or (name.endswith(".partial") and under_way)
        if name not in current and not in_use:
            folder.remove(name)


def _files_of_checkpoint(folder: Folder) -> set[str]:
    if folder.size(index.NAME) is None:
        return set()
    return {place.file for item in index.read_index(folder).items.values() for _, place in item.chunks}


def _is_alive(marker: re.Match[str], own: Claim) -> bool:
    if marker["machine"] == _this_machine():
        try:
            os.kill(int(marker["process"]), 0)
        except ProcessLookupError:
            return False
        except PermissionError:  # another user's
            pass
    try:
        return own.age_s(marker[0]) < _LONGEST_SAVE_S
    except CheckpointError:  # it has just ended, or the store has no times
        return True


@cache
def _this_machine() -> str:
    """The same wherever a process's number means the same process."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return xxh3_64_hexdigest(" ".join(names).encode(errors="replace"))
