"""The always-on recorder of collectives."""

import json
import os
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.capture import process
from rankwise.capture.calls import Call, Form, GroupCounter, comms_id
from rankwise.capture.heartbeat import stack_of, stack_of_failure
from rankwise.capture.latency import CollectiveStatistics, Latencies
from rankwise.capture.notices import absent, failure_in, reason, warn
from rankwise.capture.prometheus import exposition
from rankwise.capture.tracker import tracker
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.records.log_writer import AWAITED, Clock, LogWriter, line
from rankwise.records.run_folder import absolute, log_path

_FIELDS = 5
_MOST_BUFFERED, _WAKE_AT = 65_536 * _FIELDS, 1024 * _FIELDS
_FLUSH_S, _HEARTBEAT_S, _PROMETHEUS_S = 0.25, 1.0, 5.0
_MOST_OPEN_LISTED, _MOST_FRAMES = 512, 40


class CollectiveRecorder:
    """Records every collective of this process, from `start` to `stop` or through a `with` block."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        prometheus: str | os.PathLike[str] | None = None,
        device_times: bool = False,
        _launch: str = "",
    ) -> None:
        self._folder = None if folder is None else Path(absolute(folder))
        self._prometheus = None if prometheus is None else Path(absolute(prometheus))
        self._device_times, self._launch = device_times, _launch
        self._has_untimed_calls = False
        self._buffer: list[Any] = []  # the calls' fields in a row, which gives the garbage collector nothing to do
        self._groups: list[GroupCounter] = []  # not yet written
        self._sites_written = 0
        self._latencies = Latencies()
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._writer: LogWriter | None = None
        self._who: process.Identity | None = None
        self._owner: int | None = None  # the process in which it runs
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._written_at = self._exposed_at = self._last_number = 0.0
        self._caller = threading.get_ident()
        self._has_tail = False
        self.dropped = 0

    def start(self) -> "CollectiveRecorder":
        if self._owner is not None:
            return self
        self._owner = os.getpid()
        tracker.acquire(self._device_times)
        self._groups = list(tracker.groups.values())
        tracker.on_group.append(self._add_group)
        tracker.on_finish.append(self._add)
        tracker.sites.on_new.append(self._add_site)
        process.at_exit(self._stop_at_exit)
        if dist.is_initialized():
            self._open()
        return self

    def stop(self, error: BaseException | None = None) -> None:
        """Writes what is left. An `error` is kept as the reason why the rank stopped."""
        if self._owner != os.getpid():
            return
        self._owner = None
        if self._thread:
            self._wake.set()
            self._thread.join()
            self._flush(closing=True, error=error)
        tracker.on_group.remove(self._add_group)
        tracker.on_finish.remove(self._add)
        tracker.sites.on_new.remove(self._add_site)
        if self._has_tail:
            tracker.tail = None
        if self._writer:
            self._writer.close(complete=not self.dropped)
        self._thread = self._writer = None
        tracker.release(self._device_times)

    def __enter__(self) -> "CollectiveRecorder":
        return self.start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop(error)

    def step(self) -> None:
        """Optional: call it after each step, and the analysis speaks of steps and not only of seconds."""
        tracker.step += not tracker.steps_are_found

    def statistics(self) -> list[CollectiveStatistics]:
        """This rank's collectives so far, by kind, group and size."""
        with self._lock:
            if self._thread and self._owner == os.getpid():
                self._flush()
            self._warn_of_untimed_calls()
            return list(self._latencies.statistics())

    def _warn_of_untimed_calls(self) -> None:
        if self._has_untimed_calls and not self._device_times:
            warn("Collectives on a device have no latencies, unless you give --device-times or device_times=True.")

    def _stop_at_exit(self) -> None:
        # Multiprocessing runs its finalisers while the exception that ends the process is still being raised.
        self.stop(sys.exc_info()[1] or getattr(sys, "last_value", None))

    def _open(self) -> None:
        """Not before the process has a rank."""
        self._who, self._caller = process.identity(), threading.get_ident()
        if self._folder is not None:
            header = {"launch": self._launch, "pid": os.getpid(), "started_ns": time.time_ns()}
            header |= {"epoch_ns": self._epoch_ns, "versions": process.versions(), "settings": process.settings()}
            try:
                process.claim(self._folder, self._who)
                self._writer = LogWriter(log_path(self._folder, self._who.rank), self._who._asdict() | header)
                self._sites_written = 0
                if tracker.tail is None:
                    tracker.tail, self._has_tail = self._writer.open_tail(), True
            except OSError as error:
                warn(f"Cannot record collectives in {self._folder}: {reason(error)}. The job goes on.")
        self._thread = threading.Thread(target=self._run, name="rankwise recorder", daemon=True)
        self._thread.start()

    def _add_group(self, group: GroupCounter) -> None:
        self._groups.append(group)
        if self._thread is None:
            self._open()
        self._flush()  # at once: without its group, a call in the tail would mean nothing

    def _add_site(self) -> None:
        if self._writer:
            self._flush()  # at once: a call from a new place is the likeliest to abort the process

    def _add(self, call: Call) -> None:
        if (waiting := len(self._buffer)) >= _MOST_BUFFERED:
            self.dropped += 1
            return
        self._buffer.extend((call.form, call.step, call.seq, call.start_ns, call.end_ns))
        if waiting == _WAKE_AT or call.form.error is not None:
            self._wake.set()

    def _run(self) -> None:
        while self._owner is not None:
            self._wake.wait(_FLUSH_S)
            self._wake.clear()
            self._flush()

    def _flush(self, closing: bool = False, error: BaseException | None = None) -> None:
        with self._lock:
            try:
                tracker.poll(threading.current_thread() is self._thread)
                self._write(closing, error)
                self._expose(closing)
            except Exception as failure:
                warn(f"Cannot record collectives: {reason(failure)}. The job goes on, and this is tried again.")

    def _write(self, closing: bool, error: BaseException | None) -> None:
        # In this order, each call that `issued` counts is either open or in the buffer.
        issued = {group.name: group.issued for group in list(tracker.groups.values())}
        still_open = list(tracker.open.values())[:_MOST_OPEN_LISTED]
        fields = self._buffer[:]
        del self._buffer[: len(fields)]
        calls = list(zip(*[iter(fields)] * _FIELDS, strict=True))
        by_form: dict[Form, list[int]] = defaultdict(list)
        for form, _, _, start_ns, end_ns in calls:
            by_form[form].append(end_ns - start_ns)
        for form, latencies in by_form.items():
            if form.clock not in Clock.WITH_END:
                self._has_untimed_calls = True
            elif form.error is None:
                self._latencies.series_of(form).add(latencies)
        idle = not calls and not self._groups and self._last_number == tracker.last_number
        idle &= self._sites_written == len(tracker.sites.lines)
        self._last_number = tracker.last_number
        if self._writer is None or (idle and not closing and time.monotonic() - self._written_at < _HEARTBEAT_S):
            if self._writer is None:
                self._groups.clear()
            return
        state = line(
            "state",
            time_ns=time.time_ns(),
            clock_ns=time.monotonic_ns() + self._epoch_ns,
            issued=issued,
            open=[self._as_open(call) for call in still_open if not call.end_ns],
            dropped=self.dropped,
            stack=stack_of(self._caller, _MOST_FRAMES) if idle and not closing else stack_of_failure(error),
            closed=closing,
            error=failure_in(error),
            blind=not tracker.active,
            absent=dict(absent),
            profiled=list(tracker.profiled),
        )
        groups, self._written_at = self._groups[:], time.monotonic()
        sites = tracker.sites.lines[self._sites_written :]
        try:
            self._writer.write([group.line() for group in groups] + sites, self._lines(calls) + state)
        except OSError:
            self.dropped += len(calls)
            raise
        del self._groups[: len(groups)]
        self._sites_written += len(sites)

    def _lines(self, calls: list[tuple[Any, ...]]) -> str:
        epoch_ns = self._epoch_ns
        return "".join(
            [
                f'{form.prefix},"step":{step},"seq":{seq},"start_ns":{start_ns + epoch_ns},"end_ns":{end_ns + epoch_ns}'
                + (f',"comms_id":"{comms_id(form, seq)}"}}\n' if seq else "}\n")
                for form, step, seq, start_ns, end_ns in calls
            ]
        )

    def _as_open(self, call: Call) -> dict[str, Any]:
        own = {"step": call.step, "seq": call.seq, "start_ns": call.start_ns + self._epoch_ns}
        named = {"comms_id": comms_id(call.form, call.seq)} if call.seq else {}
        return json.loads(call.form.prefix + "}") | own | {"awaited": call.state == AWAITED} | named

    def _expose(self, closing: bool) -> None:
        if self._prometheus is None or self._who is None:
            return
        if closing or time.monotonic() - self._exposed_at >= _PROMETHEUS_S:
            self._exposed_at, now_ns = time.monotonic(), time.monotonic_ns()
            oldest_ns = min((call.start_ns for call in list(tracker.open.values())), default=now_ns)
            rank, statistics = self._who.rank, list(self._latencies.statistics())
            self._warn_of_untimed_calls()
            # An age of 0 would hide a hang from the alert that watches it.
            sees_ends = self._device_times or not self._has_untimed_calls
            waiting_s = (now_ns - oldest_ns) / 1e9 if sees_ends else None
            try:
                with atomic(self._prometheus / f"rankwise_rank{rank}.prom") as file:
                    file.write(exposition(rank, statistics, self.dropped, waiting_s).encode())
            except RankwiseError as error:
                warn(f"{error} The job goes on.")
