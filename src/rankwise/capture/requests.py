"""Starts a window on request, on the same steps on all ranks, with no collective and no wait in the job.

Rank 0 watches the folder, picks steps a little ahead, and posts them in the job's store. The others poll that.
"""

import json
import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.capture import internals, process
from rankwise.capture.notices import warn
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.plan import MOST_STEPS
from rankwise.records.run_folder import ANSWER, REQUEST

_MOST_POLLS_PER_S = 1000  # of all ranks together
_numbers = count()


class Requests:
    def __init__(self, folder: Path, steps: int, progress: Callable[[], tuple[int, float, int]]) -> None:
        self._folder, self._steps, self._progress = folder, steps, progress
        self._windows: deque[range] = deque()
        self._number = next(_numbers)
        self._count = self._taken_until = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwise requests", daemon=True)
        self._thread.start()

    def take(self, step: int) -> range | None:
        while self._windows:
            if (window := self._windows.popleft()).start >= step:
                return window
            warn(f"The request for a window from step {window.start} reached this rank too late. Request again.")
        return None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def _run(self) -> None:
        poll_s = 0.25
        while not self._closed.wait(poll_s):
            with suppress(RuntimeError, ValueError, OSError, RankwiseError):  # the store goes when the job ends
                who = process.identity()
                poll_s = max(0.25, who.world_size / _MOST_POLLS_PER_S)
                store = internals.world_store() if dist.is_initialized() else None
                if who.rank == 0:
                    self._answer(store, poll_s)
                elif store is not None and store.check([self._key]):
                    self._add(range(*json.loads(store.get(self._key))))
                del store

    @property
    def _key(self) -> str:
        return f"rankwise/window/{self._number}/{self._count}"

    def _add(self, window: range) -> None:
        self._windows.append(window)
        self._count, self._taken_until = self._count + 1, window.stop

    def _answer(self, store: Any, poll_s: float) -> None:
        step, step_s, planned_until = self._progress()
        if not step_s:
            return
        text = (self._folder / REQUEST).read_text()[:20].strip()
        (self._folder / REQUEST).unlink()
        steps = min(max(int(text), 1), MOST_STEPS) if text.isdecimal() else self._steps
        first = max(step + 3 + math.ceil((2 * poll_s + 0.5) / step_s), planned_until + 1, self._taken_until + 1)
        if store is not None:
            store.set(self._key, json.dumps([first, first + steps]))
        self._add(range(first, first + steps))
        with atomic(self._folder / ANSWER) as file:
            file.write(json.dumps({"first_step": first, "steps": steps, "step": step}).encode())
