"""Where things are in the folder of a recorded run."""

import os
import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from rankwise.core.errors import RankwiseError
from rankwise.records.step_log import STEPS

COLLECTIVES = "collectives"
MEMORY = "memory"  # the snapshots of GPUs that ran out
STARTUP = "startup"  # the heartbeats that `record` keeps until a process has its group
# What the watcher writes.
ALERTS, SNAPSHOT, PROFILES = "alerts.jsonl", "watch.json", "profiles"
EARLIER = ".earlier"  # hidden, so that an analysis of the folder passes it over
REQUEST, ANSWER = ".request", ".answer"
# A running job touches the first this often. A job that ends having written nothing leaves the second.
RUNNING, ENDED, HEARTBEAT_S = ".running", ".ended", 2.0
LOG_NAME = re.compile(r"rank(\d{1,7})_collectives(?:\.older)?\.jsonl(?:\.gz)?", re.IGNORECASE)

_OWN_FILE = re.compile(r"rank(\d+)_(?:trace\.json|collectives\.|out_of_memory\.)")


def absolute(folder: str | os.PathLike[str]) -> str:
    """So that it stays put when the job changes its working directory."""
    if "://" in (name := os.fspath(folder)):
        raise RankwiseError(f"Cannot record to {name}. Record to a folder, and copy that to the store afterwards.")
    return os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 (Path raises for an unknown user)


def trace_path(folder: Path, first_step: int, rank: int) -> Path:
    return folder / f"iteration_{first_step}" / f"rank{rank}_trace.json.gz"


def snapshot_path(folder: Path, rank: int) -> Path:
    return folder / MEMORY / f"rank{rank}_out_of_memory.pickle"


def log_path(folder: Path, rank: int) -> Path:
    return folder / COLLECTIVES / f"rank{rank}_collectives.jsonl.gz"


def older_log_path(log: Path) -> Path:
    return log.with_name(log.name.replace(".jsonl", ".older.jsonl"))


def tail_path(log: Path) -> Path:
    return log.with_name(log.name.partition(".")[0] + ".tail")


def has_recordings(folder: Path) -> bool:
    return any(folder.glob("iteration_*")) or (folder / COLLECTIVES).exists() or (folder / STEPS).exists()


class Heartbeat:
    """Tells `rankwise request` whether a job is there to answer. Nothing here fails, and `beat` may be called often."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._due = folder, 0.0

    def beat(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + HEARTBEAT_S
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / RUNNING).touch()
                (self._folder / ENDED).unlink(missing_ok=True)

    def end(self) -> None:
        with suppress(OSError):
            if self._due and has_recordings(self._folder):
                (self._folder / RUNNING).unlink()
            elif self._due:
                (self._folder / RUNNING).replace(self._folder / ENDED)


def set_aside(folder: Path, rank: int, world_size: int) -> Path | None:
    """Moves this rank's files from an earlier run out of the way, and says where to.

    Each rank moves its own, so none has to wait for another. Rank 0 also moves those of ranks that no longer exist.
    """

    def owned(root: Path) -> list[Path]:
        paths = [*root.glob("iteration_*/rank*"), *root.glob(f"{COLLECTIVES}/rank*"), *root.glob(f"{MEMORY}/rank*")]
        owners = [(path, int(found[1])) for path in paths if (found := _OWN_FILE.match(path.name))]
        return [path for path, owner in owners if owner == rank or (rank == 0 and owner >= world_size)]

    if not (paths := owned(folder)):
        return None
    target = next(place for number in count(1) if not owned(place := folder / EARLIER / str(number)))
    for path in paths:
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(target / path.parent.name / path.name)
    return target
