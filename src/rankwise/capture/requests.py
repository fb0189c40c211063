"""Starts a window on request, on the same steps on all ranks, with no collective and no wait in the job.

Rank 0 watches the folder, picks steps a little ahead, and posts them in the job's store. The others poll that,
but only just after a step. Later on the store's host may have ended, and PyTorch would log a stack trace for each try.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.capture import process
from rankwise.capture.notices import optional, warn
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.plan import MOST_STEPS, RecordingPlan, WindowRequest
from rankwise.records.run_folder import ANSWER, REQUEST, Heartbeat

_POLL_S, _WATCHED_POLL_S = 0.25, 1.5
_MOST_POLLS_PER_S = 1000  # of all ranks together
_MOST_REQUEST_CHARACTERS = 1000


class Progress(NamedTuple):
    step: int
    step_s: float  # the shortest of the recent steps; 0 before there is one
    first_free: Callable[[int], int]  # from a step to the first from then on at which a window may start


class Requested(NamedTuple):
    steps: range
    details: WindowRequest


class Requests:
    def __init__(self, plan: RecordingPlan, name: str, progress: Callable[[], Progress]) -> None:
        """`name` is the same on every rank, and unlike that of any other listener in the job."""
        self._plan, self._folder, self._name, self._progress = plan, Path(plan.folder), name, progress
        self._windows: deque[Requested] = deque()
        self._count = self._taken_until = 0
        self._heartbeat = Heartbeat(self._folder)
        self._is_closed = False
        self._wake = threading.Event()
        self._least_poll_s = self._poll_s = _WATCHED_POLL_S if plan.watches else _POLL_S
        self._poll_due = 0.0
        self._failed_store: object = None
        self._thread = threading.Thread(target=self._run, name="rankwise requests", daemon=True)
        self._thread.start()

    def upcoming(self, step: int) -> Requested | None:
        """The next window that has been asked for. It stays the next until `take`."""
        while self._windows and (first := self._windows[0].steps.start) < step:
            self._windows.popleft()
            warn(f"The request for a window from step {first} reached this rank too late. Request again.")
        return self._windows[0] if self._windows else None

    def take(self) -> None:
        self._windows.popleft()

    def step_ended(self) -> bool:
        """Whether a window has been asked for."""
        if time.monotonic() >= self._poll_due:
            self._wake.set()
        return bool(self._windows)

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join(5)
        self._heartbeat.end()

    def _run(self) -> None:
        after_step = False
        with optional("windows on request"):
            while not self._is_closed:
                self._poll_due = time.monotonic() + self._poll_s
                # The world may be made or destroyed at any moment, and a folder may be out of reach for a while.
                with suppress(ValueError, OSError, RankwiseError):
                    self._poll(after_step)
                after_step = self._wake.wait(2 * self._poll_s)
                self._wake.clear()

    def _poll(self, after_step: bool) -> None:
        who, store = process.identity(), process.store()
        self._poll_s = max(self._least_poll_s, who.world_size / _MOST_POLLS_PER_S)
        key = process.store_key(f"window/{self._name}/{self._count}")
        if who.rank == 0:
            self._heartbeat.beat()
        try:
            if who.rank == 0:
                self._answer(store, key)
            elif after_step and store is not None and store is not self._failed_store and store.check([key]):
                first, last, details = json.loads(store.get(key))
                self._add(range(first, last), WindowRequest(**details))
        except RuntimeError:  # the store's host has ended, though a new world may follow
            self._failed_store = store

    def _add(self, steps: range, details: WindowRequest) -> None:
        self._windows.append(Requested(steps, details))
        self._count, self._taken_until = self._count + 1, steps.stop

    def _answer(self, store: Any, key: str) -> None:
        path, progress = self._folder / REQUEST, self._progress()
        if not progress.step_s or not path.exists() or process.is_bystander(self._folder, self._plan.launch):
            return
        with path.open() as file:
            text = file.read(_MOST_REQUEST_CHARACTERS)
        path.unlink()
        details = _parse(text)
        steps = min(max(details.steps or self._plan.steps, 1), MOST_STEPS)
        # Every rank must have heard of it, and have a step left to warm the profiler up.
        lead = 3 + math.ceil((2 * self._poll_s + 0.5) / progress.step_s)
        first = progress.first_free(max(progress.step + lead, self._taken_until + 1))
        if store is not None:
            store.set(key, json.dumps([first, first + steps, asdict(details)]))
        self._add(range(first, first + steps), details)
        with atomic(self._folder / ANSWER) as answer:
            answer.write(json.dumps({"first_step": first, "steps": steps, "step": progress.step}).encode())


def _parse(text: str) -> WindowRequest:
    """Whoever can write to the folder can write this, so nothing in it is taken on trust."""
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise ValueError("not a request")
    return WindowRequest(
        steps=fields["steps"] if type(fields.get("steps")) is int else None,
        **{name: fields.get(name) is True for name in ("shapes", "stacks", "memory")},
    )
