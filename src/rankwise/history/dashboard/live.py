"""Keeps a server's content up with its store. A page waits for a large one only if something may be hidden."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from rankwise.core.errors import RankwiseError
from rankwise.history.dashboard.content import Content
from rankwise.history.storage.database import EmptyStoreError, UnknownBranchError
from rankwise.history.storage.store import Store, StoreFile

_POLL_S, _QUICK_S = 30, 0.5


class _State(NamedTuple):
    batches: frozenset[str]
    hidden: list[str]
    accepted: list[str]


class Live:
    def __init__(self, store: Store, build: Callable[[], Content], complain: Callable[[RankwiseError], None]) -> None:
        self._store, self._build, self._complain = store, build, complain
        self._lock = threading.Lock()
        self._built: tuple[_State, Content | None] | None = None
        self._quick = True
        self._has_failed = False  # in its latest try at reading the store
        self._has_private: dict[str, bool] = {}  # by the name of a part
        self._refresh()

    def _state(self) -> tuple[_State, list[StoreFile]]:
        parts = self._store.retrying(self._store.parts)
        batches = frozenset(batch for part in parts for batch in part.batches)
        hidden = [*self._store.note_keys("private"), *self._store.note_keys("private-rows")]
        return _State(batches, hidden, self._store.note_keys("accepted")), parts

    def _refresh(self) -> Content | None:
        with self._lock:
            state, _ = self._state()
            if self._built is None or state != self._built[0]:
                began, content = time.thread_time(), None
                try:
                    content = self._build()
                except EmptyStoreError as error:
                    if isinstance(error, UnknownBranchError) and self._built is None:
                        raise
                self._built, self._quick = (state, content), time.thread_time() - began < _QUICK_S
                self._has_failed = False
            return self._built[1]

    def _refresh_or_complain(self) -> None:
        try:
            self._refresh()
        except RankwiseError as error:
            self._complain(error)
            self._has_failed = True

    def content(self, newest: bool) -> Content | None:
        """It never has what is private by now. Without `newest`, it otherwise stays what the page began with."""
        assert self._built is not None
        built, content = self._built
        if self._store.retrying(lambda: self._may_show_too_much(built)) or (newest and (self._quick or not content)):
            return self._refresh()
        if newest and not self._lock.locked():
            threading.Thread(target=self._refresh_or_complain, daemon=True).start()
        return content

    def staleness(self) -> str | None:
        """For visitors: why the content is not the store's latest, if it is not."""
        assert self._built is not None
        if self._state()[0] == self._built[0]:
            return None
        if self._has_failed:
            return (
                "These results are out of date, since a file in the store cannot be read. The server's log says which."
            )
        return "Newer results are being read. Load the page again in a minute."

    def _may_show_too_much(self, built: _State) -> bool:
        now, parts = self._state()
        if now.hidden != built.hidden or not built.batches <= now.batches:
            return True
        # A private result hides its public twin.
        new_parts = [part for part in parts if not part.batches <= built.batches]
        for part in (part for part in new_parts if part.name not in self._has_private):
            self._has_private[part.name] = self._store.has_private(part)
        return any(self._has_private[part.name] for part in new_parts)

    def poll(self) -> None:
        while True:
            time.sleep(_POLL_S)
            self._refresh_or_complain()
