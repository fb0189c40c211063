"""Saves the allocator's snapshot when a GPU runs out of memory, before the exception frees anything."""

import os
import pickle
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from rankwise.capture import internals, process
from rankwise.capture.census import Census
from rankwise.capture.notices import cause_of_exit, optional, warn
from rankwise.core.files import atomic
from rankwise.records.run_folder import snapshot_path

_PART = "a snapshot if a GPU runs out of memory"
_HISTORY_ENTRIES = 200_000  # several steps of a large model
# Some jobs run out on purpose, as when they search for a batch size, and cuDNN does when it tries its algorithms.
_PAUSE_S = 60.0


class OutOfMemoryWatch:
    """One for each process, since PyTorch cannot take an observer off again. Nothing here starts CUDA, or raises."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._is_attached = self._has_history = False
        self._due = 0.0
        self._unsaved: dict[str, Any] | None = None

    def start(self, folder: Path, with_history: bool) -> None:
        """The history of allocations slows each of them, so it is kept only where the user asked for memory."""
        self._folder = folder
        with optional(_PART):
            if not self._is_attached:
                self._is_attached = True
                internals.when_cuda_starts(self._attach)
            if with_history and not self._has_history:
                self._has_history = True
                internals.when_cuda_starts(self._keep_history)

    def _attach(self) -> None:
        with optional(_PART):
            internals.on_out_of_memory(self._ran_out)
            process.at_exit(self._save_if_fatal)

    def _keep_history(self) -> None:
        with optional("the history of allocations before a GPU runs out of memory"):
            internals.keep_allocation_history(_HISTORY_ENTRIES)

    def _ran_out(self, device: int, requested_bytes: int, total_bytes: int, free_bytes: int) -> None:
        with optional(_PART):
            frames = [
                {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
                for frame, line in traceback.walk_stack(sys._getframe())
            ]
            self._unsaved = {
                "device": device,
                "requested_bytes": requested_bytes,
                "total_bytes": total_bytes,
                "free_bytes": free_bytes,
                "frames": frames,
            }
            if time.monotonic() >= self._due:
                self._save()

    def _save_if_fatal(self) -> None:
        """The exception's frames still hold the step's tensors."""
        error = cause_of_exit(sys.exc_info()[1] or getattr(sys, "last_value", None))
        if self._unsaved and isinstance(error, torch.OutOfMemoryError):
            with optional(_PART):
                self._save()

    def _save(self) -> None:
        assert self._folder
        failure, self._unsaved, self._due = self._unsaved, None, time.monotonic() + _PAUSE_S
        who = process.identity()
        notes: dict[str, Any] = {"rank": who.rank, "world_size": who.world_size, "out_of_memory": failure}
        snapshot = internals.allocator_snapshot()
        with optional("what the tensors in a snapshot are for"):
            tensors = Census(notes_frees=False).tensors
            notes["tensors"] = [list(tensor._replace(category=tensor.category.value)) for tensor in tensors]  # type: ignore[arg-type]
        process.claim(self._folder, who, is_quiet=True)
        with atomic(path := snapshot_path(self._folder, who.rank)) as file:
            pickle.dump({**snapshot, "rankwise": notes}, file)
        warn(f"A GPU ran out of memory. To see why, run: rankwise memory {os.fspath(path.parents[1])}")


watch = OutOfMemoryWatch()
