"""Sees every collective of this process begin and end."""

import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from mmap import mmap
from time import monotonic_ns
from typing import Any

import torch

from rankwise.capture import internals
from rankwise.capture.calls import Call, Form, GroupCounter
from rankwise.capture.device_clock import DeviceClock
from rankwise.capture.host_clock import HostClock
from rankwise.capture.internals import Patches, Route
from rankwise.capture.notices import note_absent, optional, reason
from rankwise.capture.operators import OPERATORS, WITHOUT_FUTURE, HookedOperator, flattened
from rankwise.capture.sites import CallSites
from rankwise.core.collectives import Kind
from rankwise.records.log_writer import FAILED, FINISHED, TAIL_SLOT, TAIL_SLOTS, Clock

# All-to-alls may have a new size every time, and a job may never wait for its sends.
_MOST_FORMS = 2048
_MOST_OPEN = 8192

COLLECTIVES = "the ids and records of collectives"

_SLOT_BYTES = TAIL_SLOT.size
_SUM = torch.distributed.ReduceOp.SUM.value
_sessions = count()


class Tracker:
    """One for each process, shared by all that listen. Nothing that goes wrong in here reaches the job."""

    def __init__(self) -> None:
        self.active = False
        self.step = 0
        self.profiled: deque[tuple[int, int]] = deque(maxlen=4)  # the first and last steps that windows have slowed
        self.steps_are_found = False  # by `rankwise record`, so that the job's own marks would count them twice
        self.groups: dict[tuple[str, tuple[int, ...]], GroupCounter] = {}
        self.open: dict[int, Call] = {}  # by number
        self.on_call: Callable[[Call], None] | None = None
        self.on_group: list[Callable[[GroupCounter], None]] = []
        self.on_finish: list[Callable[[Call], None]] = []
        self.tail: mmap | None = None
        self.sites = CallSites()
        self.last_number = 0
        self.clock = DeviceClock(self.finish)
        self._users = self._timers = self._session = 0  # timers are the users that want device times
        self._numbers = count(1)
        self._patches = Patches()
        self._by_identity: dict[int, GroupCounter] = {}
        self._host_clock = HostClock(self.finish, self._mark)
        self._batch: list[Call] | None = None
        self._batch_start: Any = None
        atexit.register(self._host_clock.let_callbacks_run)
        os.register_at_fork(after_in_child=self._after_fork)

    def acquire(self, device_times: bool = False, session: int | None = None) -> None:
        """Ids agree between ranks that give the same `session`. By default it is how often this has been called."""
        self._count_timer(device_times)
        self._users += 1
        if self._users > 1:
            return
        self._session, self.step = next(_sessions) if session is None else session, 0
        with optional("a guard against graph captures on other threads"):
            self._patches.on_capture(self.clock.set_capturing)
        with optional(COLLECTIVES):
            internals.check_kernels()
            self._host_clock.install()
            self._patches.on_batch(self._open_batch, self._close_batch)
            for name in OPERATORS.keys() & internals.operator_names("c10d"):
                self._patches.kernel("c10d", name, self._hook(name, OPERATORS[name]))
            self.active = True

    def release(self, device_times: bool = False) -> None:
        self._count_timer(-device_times)
        self._users -= 1
        if not self._users:
            self.active = False
            with optional(COLLECTIVES):
                self._patches.undo()
                self._host_clock.uninstall()
            self.clock.reset()
            self.groups, self.open, self._by_identity = {}, {}, {}

    def _count_timer(self, change: int) -> None:
        self._timers += change
        for group in self.groups.values():  # each form says how its calls are timed
            group.forms.clear()

    def _after_fork(self) -> None:
        """A child of a rank is a helper. A child of a launcher is a rank, and starts afresh."""
        self.active = self.active and not self.groups and not torch.distributed.is_initialized()
        self.on_call, self.on_group, self.on_finish, self.tail = None, [], [], None
        self.sites.on_new = []
        self._host_clock.callbacks_due.clear()

    def _hook(self, name: str, operator: HookedOperator) -> Callable[..., Any]:
        """Runs for every collective, so it looks nothing up twice."""
        names, redispatch = internals.operator("c10d", name)
        group_at, buffer_at, depth = names.index("process_group"), names.index(operator.buffer), operator.depth
        splits_at, peer_at, tag_at, async_at = (
            names.index(each) if each in names else 0 for each in (operator.splits, operator.peer, "tag", "async_op")
        )
        reduction_at = names.index("reduce_op") if operator.kind is Kind.ALL_REDUCE else 0
        always_async = operator.kind is not Kind.BARRIER
        routes: dict[int, Route] = {}
        unbox_group, unbox_work = internals.ProcessGroup.unbox, internals.Work.unbox

        def hook(keys: Any, *arguments: Any) -> Any:
            route = routes.get(raw := keys.raw_repr()) or routes.setdefault(raw, internals.route_of(keys))
            if not (self.active and route.real) or self.clock.capturing:
                return redispatch(route.keys, *arguments)
            try:
                process_group = unbox_group(arguments[group_at])
                group = self._by_identity.get(id(process_group)) or self._meet(process_group)
                tensors = arguments[buffer_at] if depth == 1 else flattened(arguments[buffer_at], depth)
                first = tensors[0]
                key = (
                    name,
                    raw,
                    first.dtype,
                    first.numel() if len(tensors) == 1 else tuple(tensor.numel() for tensor in tensors),
                    # Asking takes 2 us, so it is done only for a trace.
                    internals.reduction_of(arguments[reduction_at]) if reduction_at and self.on_call else None,
                    splits_at and not (arguments[splits_at] or arguments[splits_at - 1]),
                    arguments[peer_at] if peer_at else None,
                    arguments[tag_at] if tag_at else 0,
                    # Trailing arguments that have their default are left out.
                    (len(arguments) <= async_at or arguments[async_at]) if async_at else always_async,
                )
                form = group.forms.get(key) or self._describe(group, process_group, key, tensors, route.on_host)
                if form.is_small and self.on_finish:
                    form = form.from_site(self.sites.of_caller())
                call = self.begin(form)
                event = self._start_event(form) if form.clock == Clock.DEVICE else None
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
                self._follow(call, None if boxed is None else unbox_work(boxed), event, arguments[0])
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
            ("allreduce_", tensor.device, tensor.dtype, tensor.numel(), _SUM, False, None, 0, False),
        )
        form = group.forms.get(key) or self._describe(group, process_group, key, [tensor], tensor.is_cpu)
        call, event = self.begin(form), self._start_event(form) if form.clock == Clock.DEVICE else None
        try:
            yield
        except BaseException as error:
            self.finish(call, monotonic_ns(), reason(error))
            raise
        self._follow(call, None, event, None)

    def _give_up(self, error: Exception) -> None:
        self.active = False
        note_absent(COLLECTIVES, error)

    def group_of(self, process_group: Any) -> GroupCounter:
        return self._by_identity.get(id(process_group)) or self._meet(process_group)

    def _meet(self, process_group: Any) -> GroupCounter:
        ranks, name, description = internals.global_ranks(process_group), "unnamed", ""
        with suppress(RuntimeError):
            name, description = process_group.group_name or name, process_group.group_desc
        ranks = ranks or list(range(process_group.size()))
        # A world that is destroyed and made again has the same names. Its counts go on, so that its ids are new.
        if (group := self.groups.get((name, tuple(ranks)))) is None:
            description = "" if description == "undefined" else description
            group = GroupCounter(name, description, ranks, ranks[process_group.rank()], self._session)
            self.groups[name, tuple(ranks)] = group
            for listener in self.on_group:
                listener(group)
        group.forms.clear()
        group.shares_one_stream = internals.shares_one_stream(process_group)
        self._by_identity[id(process_group)] = group
        weakref.finalize(process_group, self._by_identity.pop, id(process_group), None).atexit = False
        return group

    def _describe(
        self, group: GroupCounter, process_group: Any, key: tuple[Any, ...], tensors: list[Any], on_host: bool
    ) -> Form:
        name, *_, reduction, even, peer, tag, is_async = key
        operator, first = OPERATORS[name], tensors[0]
        on_host = on_host or internals.backend_name(process_group, first.device) == "gloo"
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
            reduction=None if reduction is None else torch.distributed.ReduceOp.RedOpType(reduction).name.lower(),
            ends_at_wait=on_host and is_async and operator.kind in WITHOUT_FUTURE,
            clock=Clock.HOST if on_host else self._device_clock_for(group, process_group, is_async),
        )
        return form

    def _device_clock_for(self, group: GroupCounter, process_group: Any, is_async: bool) -> str:
        """Unless it is asked for device times, recording makes no call to the device and changes nothing in NCCL."""
        if not (self._timers and group.can_be_timed):
            return Clock.LAUNCH
        try:
            if is_async:
                internals.enable_timing(process_group)
        except Exception as error:
            self.clock.stop_timing(group, error)
            return Clock.LAUNCH
        return Clock.DEVICE

    def _start_event(self, form: Form) -> Any:
        """A batch's calls share the event before the first, since a blocking batch runs on the caller's stream."""
        if self._batch is None:
            return self.clock.start(form)
        if not self._batch:
            self._batch_start = self.clock.start(form)
        return None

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
        if call.form.device is None:
            self._host_clock.launched(call, work, output, self.on_call is not None)
        elif call.form.clock == Clock.LAUNCH:
            self.finish(call, monotonic_ns())
        elif self._batch is None:
            self.clock.launched([call], event, work)
        else:
            self._batch.append(call)

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured. Starting or stopping the profiler would then spoil it."""
        return self.clock.capturing or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def poll(self, own_thread: bool) -> None:
        """Notices the ends that nothing announces."""
        try:
            if self.active:
                self.clock.poll(own_thread)
                self._host_clock.poll()
        except Exception as error:
            self._give_up(error)

    def _open_batch(self) -> None:
        self._batch = []

    def _close_batch(self, work: Any) -> None:
        calls, self._batch = self._batch, None
        try:
            if calls and self.active:
                self.clock.launched(calls, self._batch_start, work, is_batch=True)
        except Exception as error:
            self._give_up(error)


tracker = Tracker()
