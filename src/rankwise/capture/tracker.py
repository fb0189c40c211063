"""Sees every collective of this process begin and end."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from mmap import mmap
from time import monotonic_ns, sleep
from typing import Any

import torch

from rankwise.capture import internals
from rankwise.capture.calls import Call, Form, Group
from rankwise.capture.device_clock import DeviceClock
from rankwise.capture.internals import Patches, Route, uncompiled
from rankwise.capture.notices import reason, warn
from rankwise.capture.operators import OPERATORS, WITHOUT_FUTURE, Operator, flattened
from rankwise.core.collectives import Kind
from rankwise.formats.log_writer import AWAITED, FAILED, FINISHED, TAIL_SLOT, TAIL_SLOTS

# All-to-alls may have a new size every time, and a job may never wait for its sends.
_MOST_FORMS = 2048
_MOST_OPEN = 8192
_EXIT_WAIT_S = 60

_SLOT_BYTES, _Work = TAIL_SLOT.size, internals.Work
_unbox_group, _unbox_work = internals.ProcessGroup.unbox, internals.Work.unbox
_sessions = count()
_kept = threading.local()


class Tracker:
    """One for each process, shared by all that listen. Nothing that goes wrong in here reaches the job."""

    def __init__(self) -> None:
        self.active = False
        self.step = 0
        self.steps_are_found = False  # by `rankwise record`, so that the job's own marks would count them twice
        self.groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self.open: dict[int, Call] = {}  # by number
        self.on_call: Callable[[Call], None] | None = None
        self.on_group: list[Callable[[Group], None]] = []
        self.on_finish: list[Callable[[Call], None]] = []
        self.tail: mmap | None = None
        self.last_number = 0
        self.clock = DeviceClock(self.finish)
        self._users = self._session = 0
        self._numbers = count(1)
        self._patches = Patches()
        self._by_identity: dict[int, Group] = {}
        self._watched: dict[Any, Call] = {}  # by work, where only a wait shows the end
        self._by_output: dict[int, weakref.ref[Any]] = {}  # those works, by their output's address
        self._watching_functional = False
        self._batch: list[Call] | None = None
        self._callbacks_due: set[int] = set()
        atexit.register(self._let_callbacks_run)
        os.register_at_fork(after_in_child=self._after_fork)

    def acquire(self) -> None:
        self._users += 1
        if self._users > 1:
            return
        self._session, self.active, self.step = next(_sessions), True, 0
        present = internals.operator_names("c10d")
        for name in OPERATORS.keys() & present:
            self._patches.kernel("c10d", name, self._hook(name, OPERATORS[name]))
        self._patches.replace(internals.Work, "wait", self._wait_hook())
        self._patches.on_batch(self._open_batch, self._close_batch)
        self._patches.on_capture(lambda capturing: self.clock.set_capturing(capturing))

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.active = self._watching_functional = False
            self._patches.undo()
            self._forget()

    def _forget(self) -> None:
        self.groups, self.open, self._by_identity, self._watched = {}, {}, {}, {}
        self.clock = DeviceClock(self.finish)

    def _after_fork(self) -> None:
        """A child of a rank is a helper. A child of a launcher is a rank, and starts afresh."""
        self.active = self.active and not self.groups and not torch.distributed.is_initialized()
        self.on_call, self.on_group, self.on_finish, self.tail = None, [], [], None
        self._callbacks_due.clear()

    def _hook(self, name: str, operator: Operator) -> Callable[..., Any]:
        """Runs for every collective, so it looks nothing up twice."""
        names, redispatch = internals.operator("c10d", name)
        group_at, buffer_at, depth = names.index("process_group"), names.index(operator.buffer), operator.depth
        splits_at, peer_at, tag_at, async_at = (
            names.index(each) if each in names else 0 for each in (operator.splits, operator.peer, "tag", "async_op")
        )
        always_async = operator.kind is not Kind.BARRIER
        routes: dict[int, Route] = {}

        def hook(keys: Any, *arguments: Any) -> Any:
            route = routes.get(raw := keys.raw_repr()) or routes.setdefault(raw, internals.route_of(keys))
            if not (self.active and route.real) or self.clock.capturing:
                return redispatch(route.keys, *arguments)
            try:
                process_group = _unbox_group(arguments[group_at])
                group = self._by_identity.get(id(process_group)) or self._meet(process_group)
                tensors = arguments[buffer_at] if depth == 1 else flattened(arguments[buffer_at], depth)
                first = tensors[0]
                key = (
                    name,
                    raw,
                    first.dtype,
                    first.numel() if len(tensors) == 1 else tuple(tensor.numel() for tensor in tensors),
                    splits_at and not (arguments[splits_at] or arguments[splits_at - 1]),
                    arguments[peer_at] if peer_at else None,
                    arguments[tag_at] if tag_at else 0,
                    # Trailing arguments that have their default are left out.
                    (len(arguments) <= async_at or arguments[async_at]) if async_at else always_async,
                )
                form = group.forms.get(key) or self._describe(group, process_group, key, tensors, route.on_host)
                call = self.begin(form)
                event = None if form.device is None or self._batch is not None else self.clock.event(form.device)
            except Exception as error:
                self._give_up(error)
                return redispatch(route.keys, *arguments)
            try:
                result = redispatch(route.keys, *arguments)
            except BaseException as error:
                self.finish(call, monotonic_ns(), reason(error))
                raise
            try:
                boxed = result[1] if type(result) is tuple else result
                self._follow(call, None if boxed is None else _unbox_work(boxed), event, arguments[0])
            except Exception as error:
                self._give_up(error)
            return result

        return hook

    @contextmanager
    def outside(self, process_group: Any, tensor: Any) -> Iterator[None]:
        """Around a blocking all-reduce that passes no operator of c10d's."""
        if not self.active or self.clock.capturing:
            yield
            return
        group, key = (
            self.group_of(process_group),
            ("allreduce_", tensor.device, tensor.dtype, tensor.numel(), False, None, 0, False),
        )
        form = group.forms.get(key) or self._describe(group, process_group, key, [tensor], tensor.is_cpu)
        call, event = self.begin(form), None if form.device is None else self.clock.event(form.device)
        try:
            yield
        except BaseException as error:
            self.finish(call, monotonic_ns(), reason(error))
            raise
        self._follow(call, None, event, None)

    def _give_up(self, error: Exception) -> None:
        self.active = False
        warn(f"Collectives are no longer recorded on this rank, and the job goes on. {reason(error)}")

    def group_of(self, process_group: Any) -> Group:
        return self._by_identity.get(id(process_group)) or self._meet(process_group)

    def _meet(self, process_group: Any) -> Group:
        ranks, name, description = internals.global_ranks(process_group), "unnamed", ""
        with suppress(RuntimeError):
            name, description = process_group.group_name or name, process_group.group_desc
        ranks = ranks or list(range(process_group.size()))
        # A world that is destroyed and made again has the same names. Its counts go on, so that its ids are new.
        if (group := self.groups.get((name, tuple(ranks)))) is None:
            description = "" if description == "undefined" else description
            group = Group(name, description, ranks, ranks[process_group.rank()], self._session)
            self.groups[name, tuple(ranks)] = group
            for listener in self.on_group:
                listener(group)
        group.forms.clear()
        self._by_identity[id(process_group)] = group
        weakref.finalize(process_group, self._by_identity.pop, id(process_group), None).atexit = False
        return group

    def _describe(
        self, group: Group, process_group: Any, key: tuple[Any, ...], tensors: list[Any], on_host: bool
    ) -> Form:
        name, *_, even, peer, tag, is_async = key
        operator, first = OPERATORS[name], tensors[0]
        on_host = on_host or internals.backend_name(process_group, first.device) == "gloo"
        if not on_host and is_async:
            internals.enable_timing(process_group)
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        is_barrier = operator.kind is Kind.BARRIER
        if len(group.forms) >= _MOST_FORMS:
            group.forms.clear()
        form = group.forms[key] = Form(
            group,
            operator.kind,
            size_bytes=0 if is_barrier else size_bytes * (len(group.ranks) if operator.is_shard else 1),
            dtype=None if is_barrier else str(first.dtype).removeprefix("torch."),
            peer=group.ranks[peer] if peer is not None and 0 <= peer < len(group.ranks) else None,
            tag=tag if on_host else 0,  # NCCL ignores tags
            is_async=is_async,
            device=None if on_host else first.device,
            transfers=len(tensors) if operator.kind is Kind.REDUCE_SCATTER else 1,
            even=bool(even),
            ends_at_wait=on_host and is_async and operator.kind in WITHOUT_FUTURE,
        )
        return form

    def begin(self, form: Form) -> Call:
        number = self.last_number = next(self._numbers)
        call = self.open[number] = Call(form, number, self.step, monotonic_ns())
        group = form.group
        if form.is_message:
            group.number_message(call)
        else:
            call.seq = group.issued = group.issued + 1
        if self.tail is not None:
            slot = number % TAIL_SLOTS * _SLOT_BYTES
            TAIL_SLOT.pack_into(self.tail, slot, call.state, call.seq, call.start_ns, form.prefix_bytes)
        if self.on_call is not None:
            self.on_call(call)
        if len(self.open) > _MOST_OPEN:
            self.open.pop(next(iter(self.open)), None)
        return call

    def finish(self, call: Call, end_ns: int, error: str | None = None) -> None:
        if self.open.get(call.number) is not call or call.end_ns:
            return
        call.end_ns = end_ns
        if error is not None:
            call.form = replace(call.form, error=error)
        self._mark(call, FINISHED if error is None else FAILED)
        for each in (call,) if call.seq else call.form.group.settle(call.form.tag):
            for listener in self.on_finish:
                listener(each)
            self.open.pop(each.number, None)

    def _mark(self, call: Call, state: int) -> None:
        call.state = state
        if (tail := self.tail) is not None and self.last_number - call.number < TAIL_SLOTS:
            tail[call.number % TAIL_SLOTS * _SLOT_BYTES] = state

    def _follow(self, call: Call, work: Any, event: Any, output: Any) -> None:
        form = call.form
        if form.device is not None:
            if self._batch is None:
                self.clock.launched([call], event, work)
            else:
                self._batch.append(call)
            return
        # A callback costs more than a wait, but it runs on gloo's thread, and so ties the call to that thread's event.
        if (form.is_async or self.on_call is not None) and work is not None and form.kind not in WITHOUT_FUTURE:
            try:
                future = work.get_future()
            except RuntimeError:  # another backend may have none
                pass
            else:
                self._callbacks_due.add(call.number)
                future.add_done_callback(partial(self._future_done, call))
                return
        if type(work) is not _Work:  # there is none, or its `wait` is its own and would go unseen
            self.finish(call, monotonic_ns())
            return
        if form.is_async and not form.is_message:
            self._watch_functional(work, output[-1] if isinstance(output, list) else output)
        self._watched[work] = call
        if len(self._watched) > _MOST_OPEN:
            self._watched.pop(next(iter(self._watched)), None)

    def _future_done(self, call: Call, future: Any) -> None:
        end_ns, failure = monotonic_ns(), None
        if not hasattr(_kept, "state"):
            _kept.state = internals.keep_thread_state()
        if self.on_call is not None:
            call.thread = threading.get_native_id()
        try:
            future.value()
        except Exception as error:
            failure = reason(error)
        self.finish(call, end_ns, failure)
        self._callbacks_due.discard(call.number)

    def _let_callbacks_run(self) -> None:
        """One that comes due while Python shuts down aborts the process. Gloo would wait for its work in any case."""
        deadline_ns = monotonic_ns() + (1 if hasattr(sys, "last_value") else _EXIT_WAIT_S) * 10**9
        while self._callbacks_due and monotonic_ns() < deadline_ns:
            sleep(0.01)
        sleep(0.01 if self.last_number else 0)  # gloo's thread takes the lock once more, to free the callback

    def _wait_hook(self) -> Callable[..., Any]:
        tracker, original = self, internals.Work.wait

        @uncompiled
        def wait(self: Any, *arguments: Any, **options: Any) -> Any:
            call = tracker._watched.pop(self, None)
            if call is None:
                return original(self, *arguments, **options)
            form = call.form
            if form.is_message:
                tracker._mark(call, AWAITED)
            try:
                result = original(self, *arguments, **options)
            except BaseException as error:
                tracker.finish(call, monotonic_ns(), reason(error))
                raise
            if form.is_message and form.peer is None:
                with suppress(RuntimeError, IndexError):
                    call.form = replace(form, peer=form.group.ranks[internals.source_rank(self)])
            tracker.finish(call, monotonic_ns())
            return result

        return wait

    def _watch_functional(self, work: Any, output: Any) -> None:
        """Functional collectives wait from C++, and gloo's reduce-scatter has no future to tell of its end."""
        if not isinstance(output, torch.Tensor):
            return
        self._by_output[output.data_ptr()] = weakref.ref(work)
        if len(self._by_output) > _MOST_OPEN:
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
                waited = self._by_output.pop(tensor.data_ptr(), None) if route.real else None
                if waited and (call := self._watched.pop(waited(), None)):
                    self.finish(call, monotonic_ns(), failure)

        self._watching_functional = True
        self._patches.kernel("_c10d_functional", "wait_tensor", hook)

    def poll(self, own_thread: bool) -> None:
        """Notices the ends that nothing announces."""
        try:
            if self.active:
                self.clock.poll(own_thread)
                for work, call in list(self._watched.items()):
                    # Within a second, a wait may yet come that says whether it failed.
                    if monotonic_ns() - call.start_ns > 10**9 and work.is_completed() and self._watched.pop(work, None):
                        self.finish(call, monotonic_ns())
        except Exception as error:
            self._give_up(error)

    def _open_batch(self) -> None:
        self._batch = []

    def _close_batch(self, work: Any) -> None:
        calls, self._batch = self._batch, None
        try:
            if calls and self.active:
                self.clock.launched(calls, self.clock.event(calls[0].form.device), work)
        except Exception as error:
            self._give_up(error)


tracker = Tracker()
