"""Learns how many updates make one iteration of a loop, and has the ranks agree on it.

A GAN updates its critic five times and then its generator. An RL loop makes a rollout and then sixteen updates. In
both, something else comes round once every so many updates of the first optimiser, and that many are one step.
"""

import math
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

from rankwise.capture import process
from rankwise.capture.notices import optional

MOST_UPDATES = 512  # in one iteration
_SIGHTINGS = 3  # at even gaps
# A window of long iterations is cut to about this, since the profiler keeps all its events in memory.
_WINDOW_S = 60.0
_POLL_S, _AGREEMENT_S = 0.05, 60.0


class Iteration(NamedTuple):
    updates: int
    most_in_a_window: int


class IterationFinder:
    def __init__(self) -> None:
        self.agreed: Iteration | None = None  # set by a thread, once every rank has found the same
        self._sightings: dict[Hashable, list[tuple[int, float]]] = {}  # by thing: after how many updates, and when
        self._ruled_out: set[Hashable] = set()
        self._has_proposed = False

    def is_following(self, thing: Hashable, updates: int) -> bool:
        """Whether it has been seen, and may yet turn out to come round."""
        seen = self._sightings.get(thing)
        return seen is not None and not self._has_proposed and updates - seen[-1][0] <= MOST_UPDATES

    def saw(self, thing: Hashable, updates: int) -> None:
        """`thing` has happened after that many updates. Several times in a row count as once."""
        if self._has_proposed or thing in self._ruled_out or updates > _SIGHTINGS * MOST_UPDATES:
            return
        seen = self._sightings.setdefault(thing, [])
        if seen and seen[-1][0] == updates:
            return
        seen.append((updates, time.monotonic()))
        first, gap = seen[0][0], updates - seen[max(len(seen) - 2, 0)][0]
        if len(seen) == 1:
            return
        if not (max(first, 2) <= gap <= MOST_UPDATES and updates == first + gap * (len(seen) - 1)):
            self._ruled_out.add(thing)
            del self._sightings[thing]
        elif len(seen) == _SIGHTINGS:
            self._propose(Iteration(gap, math.ceil(_WINDOW_S / (seen[-1][1] - seen[-2][1]))))

    def _propose(self, iteration: Iteration) -> None:
        self._has_proposed = True
        if process.identity().world_size == 1:
            self.agreed = iteration
        else:
            threading.Thread(target=self._agree, args=(iteration,), name="rankwise iterations", daemon=True).start()

    def _agree(self, iteration: Iteration) -> None:
        """What only some ranks do, such as drawing samples, must not change what a step is on those alone."""
        deadline, key = time.monotonic() + _AGREEMENT_S, process.store_key(f"iteration/{iteration.updates}")
        with optional("steps of several updates"):
            if (store := process.store()) is None:
                return
            most = int(store.compare_set(f"{key}/window", "", str(iteration.most_in_a_window)))  # the first one's
            votes, world_size = store.add(key, 1), process.identity().world_size
            while votes < world_size and time.monotonic() < deadline and threading.main_thread().is_alive():
                time.sleep(_POLL_S * (1 + world_size / 50))
                votes = store.add(key, 0)
            if votes >= world_size:
                self.agreed = Iteration(iteration.updates, most)
