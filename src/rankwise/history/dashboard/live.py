"""Keeps a server's content up with its store, without making a page wait for a large one."""

import threading
import time
from collections.abc import Callable

from rankwise.core.errors import RankwiseError
from rankwise.history.dashboard.content import Content
from rankwise.history.database import EmptyStoreError
from rankwise.history.store import Store

_POLL_S, _QUICK_S = 30, 0.5


class Live:
    def __init__(self, store: Store, build: Callable[[], Content], complain: Callable[[RankwiseError], None]) -> None:
        self._store, self._build, self._complain = store, build, complain
        self._lock = threading.Lock()
        self._state: object = None
        self._quick = True
        self.content: Content | None = None
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            batches = {batch for part in self._store.retrying(self._store.parts) for batch in part.batches}
            state = (batches, self._store.note_keys("private"), self._store.note_keys("accepted"))
            if state == self._state:
                return
            if isinstance(self._state, tuple) and state[1] != self._state[1]:
                self.content = None  # it shows what is now private
            began = time.thread_time()
            try:
                self.content = self._build()
            except EmptyStoreError:
                self.content = None
            self._state, self._quick = state, time.thread_time() - began < _QUICK_S

    def _refresh_or_complain(self) -> None:
        try:
            self.refresh()
        except RankwiseError as error:
            self._complain(error)

    def visited(self) -> None:
        if self._quick:
            self._refresh_or_complain()
        elif not self._lock.locked():
            threading.Thread(target=self._refresh_or_complain, daemon=True).start()

    def poll(self) -> None:
        while True:
            time.sleep(_POLL_S)
            self._refresh_or_complain()
