"""Who watches a run's folder, and how the folder is cleared for a new run."""

import hashlib
import os
import shutil
import socket
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.run_folder import ALERTS, COLLECTIVES, EARLIER, PROFILES, SNAPSHOT
from rankwise.records.step_log import NAME, STEPS, header_and_status

_LEASE, _TOLD = ".watcher", ".told"
_FOLLOWER = "follower"
_UNCHANGED_S = 10.0  # a lease that has not been renewed for this long is free
_ANCIENT_S = 60.0  # by the file's own time, for which two hosts' clocks must agree
_BEATING_S = 5.0


class Lease:
    """Several watchers may follow a run, as when each host starts one. Only the holder writes and asks for profiles.

    It is a file that the holder keeps rewriting, since locks do not work on every shared file system.
    """

    def __init__(self, folder: Path, is_follower: bool = False) -> None:
        self._path = folder / _LEASE
        self._name = (
            f"{socket.gethostname()} {os.getpid()} {os.urandom(4).hex()} {_FOLLOWER if is_follower else 'launch'}"
        )
        self._renewals = 0
        self._seen: tuple[str, float] = ("", 0.0)

    def hold(self) -> bool:
        """Call it about once a second. Of two that take it at once, the one whose write lasts has it the next time."""
        text = _read(self._path)
        if text != self._seen[0]:
            self._seen = (text, time.monotonic())
        is_ours = text.startswith(self._name)
        if is_ours or not _is_held(self._path) or time.monotonic() - self._seen[1] > _UNCHANGED_S:
            self._renewals += 1
            try:
                with atomic(self._path) as file:
                    file.write(f"{self._name} {self._renewals}".encode())
            except RankwiseError:  # on a full disk the holder goes on, and can still run --on-alert
                return is_ours
        return is_ours

    @property
    def is_taken(self) -> bool:
        """By any watcher."""
        return _is_held(self._path) and (not self._seen[0] or time.monotonic() - self._seen[1] <= _UNCHANGED_S)

    @property
    def is_a_followers(self) -> bool:
        """Then its holder has none of the launch's options."""
        return self._seen[0].split()[3:4] == [_FOLLOWER]

    def release(self) -> None:
        if _read(self._path).startswith(self._name):
            with suppress(OSError):
                self._path.unlink()


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(1000).decode(errors="replace")
    except OSError:
        return ""


def _is_held(path: Path) -> bool:
    try:
        host, pid, *_ = _read(path).split()
        if host == socket.gethostname() and not _is_alive(int(pid)):
            return False
        return time.time() - path.stat().st_mtime < _ANCIENT_S
    except (OSError, ValueError):
        return False


def is_watched(folder: Path) -> bool:
    return _is_held(folder / _LEASE)


def is_first_to_tell(folder: Path, news: str) -> bool:
    """True for just one of the watchers that ask about this news. Raises OSError where the folder takes no file."""
    (folder / _TOLD).mkdir(exist_ok=True)
    try:
        (folder / _TOLD / hashlib.sha256(news.encode()).hexdigest()[:24]).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def set_earlier_run_aside(folder: Path, with_recordings: bool) -> Path | None:
    """Moves a watched run's files out of the way of a new run, and says where to.

    While a watcher holds the folder, the run is still going on, and this launch is one of its hosts or a restart.
    `with_recordings` also moves what `rankwise record` left there.
    """
    if is_watched(folder):
        return None
    with suppress(OSError):
        # Other hosts may have started their ranks already.
        paths = [path for path in (folder / STEPS).glob("*") if NAME.fullmatch(path.name) and not _is_beating(path)]
        if not (paths or with_recordings):
            return None
        paths += [*folder.glob("iteration_*"), *(folder / name for name in (ALERTS, SNAPSHOT, PROFILES, COLLECTIVES))]
        if not (paths := [path for path in paths if _is_ours(path)]):
            return None
        target = next(place for number in count(1) if not (place := folder / EARLIER / str(number)).exists())
        for path in paths:
            moved = target / path.relative_to(folder)
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        shutil.rmtree(folder / _TOLD, ignore_errors=True)
        with suppress(OSError):
            (folder / STEPS).rmdir()
        return target
    return None


def _is_ours(path: Path) -> bool:
    """The user's folder may have others of the same names."""
    if path.name == PROFILES:
        return any(path.glob("step*_*.json"))
    return any(path.glob("rank*")) if path.is_dir() else path.exists()


def _is_beating(path: Path) -> bool:
    if time.time() - path.stat().st_mtime > _BEATING_S:
        return False
    try:
        header, status = header_and_status(path)
        return not status.get("ended") and (header["host"] != socket.gethostname() or _is_alive(header["pid"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # only asks
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True
