"""Times collectives by the host's clock: notices when gloo's work ends, and whether it failed."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic_ns, sleep
from typing import Any

import torch

from rankwise.capture import internals
from rankwise.capture.calls import Call
from rankwise.capture.internals import Patches, Work, uncompiled
from rankwise.capture.notices import reason
from rankwise.capture.operators import WITHOUT_FUTURE
from rankwise.records.log_writer import AWAITED

_MOST_WATCHED = 8192  # a job may never wait for its sends
_EXIT_WAIT_S = 60

_kept = threading.local()


class HostClock:
    def __init__(self, finish: Callable[[Call, int, str | None], None], mark: Callable[[Call, int], None]) -> None:
        self._finish, self._mark = finish, mark
        self._patches = Patches()
        self._watched: dict[Any, Call] = {}  # by work, where only a wait shows the end
        self._by_output: dict[int, weakref.ref[Any]] = {}  # those works, by their output's address
        self._watching_functional = False
        self.callbacks_due: set[int] = set()

    def install(self) -> None:
        self._patches.replace(Work, "wait", self._wait_hook())

    def uninstall(self) -> None:
        self._patches.undo()
        self._watched, self._by_output, self._watching_functional = {}, {}, False

    def launched(self, call: Call, work: Any, output: Any, profiled: bool) -> None:
        form = call.form
        # A callback costs more than a wait, but it runs on gloo's thread, and so ties the call to that thread's event.
        if (form.is_async or profiled) and work is not None and form.kind not in WITHOUT_FUTURE:
            try:
                future = work.get_future()
            except RuntimeError:  # another backend may have none
                pass
            else:
                self.callbacks_due.add(call.number)
                future.add_done_callback(partial(self._future_done, call, profiled))
                return
        if type(work) is not Work:  # there is none, or its `wait` is its own and would go unseen
            self._finish(call, monotonic_ns(), None)
            return
        if form.is_async and not form.is_message:
            self._watch_functional(work, output[-1] if isinstance(output, list) else output)
        self._watched[work] = call
        if len(self._watched) > _MOST_WATCHED:
            self._watched.pop(next(iter(self._watched)), None)

    def poll(self) -> None:
        for work, call in list(self._watched.items()):
            # Within a second, a wait may yet come that says whether it failed.
            if monotonic_ns() - call.start_ns > 10**9 and work.is_completed() and self._watched.pop(work, None):
                self._finish(call, monotonic_ns(), None)

    def let_callbacks_run(self) -> None:
        """One that comes due while Python shuts down aborts the process. Gloo would wait for its work in any case."""
        deadline_ns = monotonic_ns() + (1 if hasattr(sys, "last_value") else _EXIT_WAIT_S) * 10**9
        while self.callbacks_due and monotonic_ns() < deadline_ns:
            sleep(0.01)
        sleep(0.01)  # gloo's thread takes the lock once more, to free the callback

    def _future_done(self, call: Call, profiled: bool, future: Any) -> None:
        end_ns, failure = monotonic_ns(), None
        if not hasattr(_kept, "state"):
            _kept.state = internals.keep_thread_state()
        if profiled:
            call.thread = threading.get_native_id()
        try:
            future.value()
        except Exception as error:
            failure = reason(error)
        self._finish(call, end_ns, failure)
        self.callbacks_due.discard(call.number)

    def _wait_hook(self) -> Callable[..., Any]:
        clock, original = self, Work.wait

        @uncompiled
        def wait(self: Any, *arguments: Any, **options: Any) -> Any:
            call = clock._watched.pop(self, None)
            if call is None:
                return original(self, *arguments, **options)
            form = call.form
            if form.is_message:
                clock._mark(call, AWAITED)
            try:
                result = original(self, *arguments, **options)
            except BaseException as error:
                clock._finish(call, monotonic_ns(), reason(error))
                raise
            if form.is_message and form.peer is None:
                with suppress(RuntimeError, IndexError):
                    call.form = replace(form, peer=form.group.ranks[internals.source_rank(self)])
            clock._finish(call, monotonic_ns(), None)
            return result

        return wait

    def _watch_functional(self, work: Any, output: Any) -> None:
        """Functional collectives wait from C++, and gloo's reduce-scatter has no future to tell of its end."""
        if not isinstance(output, torch.Tensor):
            return
        self._by_output[output.data_ptr()] = weakref.ref(work)
        if len(self._by_output) > _MOST_WATCHED:
            self._by_output.pop(next(iter(self._by_output)))
        if self._watching_functional:
            return
        redispatch = internals.operator("_c10d_functional", "wait_tensor")[1]

        def hook(keys: Any, tensor: Any) -> Any:
            route, failure = internals.route_of(keys), None
            try:
                return redispatch(route.keys, tensor)
            except BaseException as error:
                failure = reason(error)
                raise
            finally:
                plain = route.real and tensor.layout is torch.strided
                waited = self._by_output.pop(tensor.data_ptr(), None) if plain else None
                if waited and (call := self._watched.pop(waited(), None)):
                    self._finish(call, monotonic_ns(), failure)

        self._watching_functional = True
        self._patches.kernel("_c10d_functional", "wait_tensor", hook)
