"""Makes histories from a trace that was recorded with memory.

On a device, every event has the allocator's total, so what was allocated earlier is known in sum. On the host it is
not known at all. The census that `rankwise record --memory` takes fills in both.
"""

import re

import numpy as np

from rankwise.allocations.history import UNKNOWN_SITE, Blocks, Failure, History, ModuleCall, Phase, Site, next_of
from rankwise.allocations.reading.pairing import pair
from rankwise.allocations.reading.sites import Frame, Sites, held_tensors, shown, site_of, site_of_tensor
from rankwise.core.arrays import Floats, Ints, Mask, groups, innermost, parents
from rankwise.core.stacks import short_frame
from rankwise.records.memory_notes import HOST, HeldTensor
from rankwise.traces import vocabulary
from rankwise.traces.kineto.allocations import Allocations, HostSpans, MemoryEvent
from rankwise.traces.stacks import module_class

_PYTHON_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.*)")
_MOST_DEPTH = 2000
_LOST = -2  # in place of the site of a free that was not seen
_NO_BASELINE = (
    "A trace of the CPU leaves out what was allocated before it began, such as the parameters and the optimiser's "
    "state. It may also count what an earlier profile saw, and has since been freed. rankwise record --memory gets "
    "both right."
)
_NO_ADDRESSES = "The trace is of a PyTorch that gives no addresses, so it shows only the total since it began."


class _Spans:
    """The host's spans as a tree. Rows are sorted by thread and start, and -1 stands for none."""

    def __init__(self, spans: HostSpans) -> None:
        start_us, end_us, thread = np.array(spans.start_us), np.array(spans.end_us), np.array(spans.thread, np.int64)
        order = np.lexsort((-end_us, start_us, thread))
        self.start_us, self.end_us, self.name = start_us[order], end_us[order], np.array(spans.name, np.int64)[order]
        self.names = spans.names
        self._origin_us = start_us.min() if len(order) else 0.0
        self._rows = dict(groups(thread[order]))
        self._parent = np.full(len(order), -1)
        for rows in self._rows.values():
            self._parent[rows] = np.append(rows, -1)[parents(self._ns(self.end_us[rows]))]
        self._frames = [_frame(name) for name in spans.names]
        self._forget_lines_of_first_stack()
        # A path is a chain of names. Spans that share one share their site, which is worked out once.
        self._path_of_row: dict[int, int] = {-1: 0}
        self._paths: dict[tuple[int, int, int], int] = {}
        self._stacks: list[tuple[Frame, ...]] = [()]
        self._forward_path = [0]  # by path: for a backward node, the path of its operator in the forward pass
        self._sites: dict[tuple[int, str], Site] = {}
        self._forward_row = self._forward_rows(order, spans.sequence)

    def _forget_lines_of_first_stack(self) -> None:
        """A function that was running when the profiler started has the line that it was at, and not its first."""
        for rows in self._rows.values():
            for depth, row in enumerate(rows[:_MOST_DEPTH].tolist()):
                frame = self._frames[self.name[row]]
                if not frame.file or (depth and self._parent[row] != row - 1):
                    break
                self._frames[self.name[row]] = frame._replace(line=0)

    def _ns(self, times_us: Floats) -> Ints:
        return np.rint((times_us - self._origin_us) * 1000).astype(np.int64)

    def _forward_rows(self, order: Ints, sequence: dict[int, int]) -> dict[int, int]:
        row_of = np.argsort(order).tolist()
        operators, nodes = {}, {}
        for position, number in sequence.items():
            name = self.names[self.name[row := row_of[position]]]
            if name.startswith("autograd::engine"):
                nodes[row] = number
            elif "Backward" not in name:
                operators[number] = row
        return {row: operators[number] for row, number in nodes.items() if number in operators}

    def sites(self, events: list[MemoryEvent]) -> list[Site]:
        row = np.full(len(events), -1)
        time_ns = self._ns(np.array([event.time_us for event in events]))
        for thread, chosen in groups(np.array([event.thread for event in events], np.int64)):
            if (rows := self._rows.get(thread)) is not None:
                # Times may be whole microseconds, so a span's end still belongs to it.
                found = innermost(self._ns(self.start_us[rows]), self._ns(self.end_us[rows]) + 1, time_ns[chosen])
                row[chosen] = np.append(rows, -1)[found]
        return [self._site(self._path(own), event.line) for own, event in zip(row.tolist(), events, strict=True)]

    def _path(self, row: int, ties_backward: bool = True) -> int:
        unknown = []
        while row not in self._path_of_row:
            unknown.append(row)
            row = int(self._parent[row])
        path = self._path_of_row[row]
        for row in reversed(unknown):
            forward = self._forward_path[path]
            if ties_backward and row in self._forward_row:
                forward = self._path(self._forward_row[row], ties_backward=False)
            name, outer = int(self.name[row]), path
            if (path := self._paths.setdefault((outer, name, forward), len(self._stacks))) == len(self._stacks):
                self._stacks.append((*self._stacks[outer][:_MOST_DEPTH], self._frames[name]))
                self._forward_path.append(forward)
            self._path_of_row[row] = path
        return path

    def _site(self, path: int, line: str) -> Site:
        if (path, line) not in self._sites:
            site = site_of(self._stacks[path], has_lines=False)
            if line := shown(line):
                function = re.sub(r":\S* in ", " in ", short_frame(line), count=1)
                innermost_call = max((at for at, frame in enumerate(site.frames) if frame == function), default=-1)
                frames = (short_frame(line) if at == innermost_call else frame for at, frame in enumerate(site.frames))
                site = site._replace(line=line, frames=tuple(frames))
            if site.phase is Phase.BACKWARD and (forward := self._forward_path[path]):
                modules = self._site(forward, "").modules
                site = site._replace(modules=modules, frames=(*site.frames, *modules))
            self._sites[path, line] = site
        return self._sites[path, line]

    def named(self, wanted: list[bool]) -> Ints:
        """The rows whose names are wanted, in order of time."""
        rows = np.flatnonzero(np.array(wanted, bool)[self.name])
        return rows[np.argsort(self.start_us[rows], kind="stable")]


def _frame(name: str) -> Frame:
    if module := module_class(name):
        return Frame(name, module=shown(module))
    if vocabulary.step_number(name) is not None:
        return Frame("ProfilerStep")
    if not name.startswith("<built-in") and (found := _PYTHON_FRAME.fullmatch(name[: vocabulary.SEARCHED_CHARS])):
        return Frame(found[3], found[1], int(found[2]))
    return Frame(name)


def read_histories(trace: Allocations) -> list[History]:
    """Those of the devices, or the host's if the job used none."""
    spans, census = _Spans(trace.spans), held_tensors(trace.tensors)
    devices = sorted(device for device in {*trace.events, *trace.failures} if device is not None)
    histories = []
    for device in devices or {*trace.events, *trace.failures}:
        events = sorted(trace.events.get(device, []), key=lambda event: event.time_us)
        tensors = census and [tensor for tensor in census if tensor.device == (HOST if device is None else device)]
        history = _history(device, events, spans, tensors)
        if device is not None:
            history.capacity_bytes = trace.header.device[1] or None
        if failures := trace.failures.get(device):
            _add_failure(history, max(failures), spans)
        histories.append(history)
    return histories


def _history(device: int | None, events: list[MemoryEvent], spans: _Spans, census: list[HeldTensor] | None) -> History:
    times_us = [event.time_us for event in events]
    time_us = np.array([*(times_us[:1] or [0.0]), *times_us])
    change = np.array([event.size_bytes for event in events], np.int64)
    has_addresses = all(event.address is not None for event in events)
    sites = Sites()
    blocks, freed_at = _blocks(events if has_addresses else [], time_us, spans, sites, census, device is None)
    history = History("cpu" if device is None else f"cuda:{device}", blocks, list(sites), time_us, freed_at)
    history.has_baseline = census is not None or (device is not None and has_addresses)
    if not has_addresses:
        total = np.append(0, np.cumsum(change))
        history.unseen = total - total.min()
        history.warnings.append(_NO_ADDRESSES)
    elif device is None and census is None:
        history.warnings.append(_NO_BASELINE)
    if events and all(event.allocated_bytes is not None for event in events) and (device is not None or not census):
        _add_totals(history, events, change, follows_totals=device is not None)
    _add_steps(history, spans)
    if device is None:
        _end_lost_blocks(history)
    history.calls = _calls(history, spans)
    return history


def _blocks(
    events: list[MemoryEvent],
    time_us: Floats,
    spans: _Spans,
    sites: Sites,
    census: list[HeldTensor] | None,
    is_host: bool,
) -> tuple[Blocks, Ints]:
    """With the site of each one's free. The census stands before the events, as allocations at position 0."""
    held, length = census or [], len(time_us)
    size = np.array([tensor.size_bytes for tensor in held] + [event.size_bytes for event in events], np.int64)
    addresses = [tensor.address or -1 - row for row, tensor in enumerate(held)] + [event.address for event in events]
    site = np.array([sites[each] for each in (*map(site_of_tensor, held), *spans.sites(events))], np.int64)
    position = np.maximum(np.arange(len(size)) - len(held) + 1, 0)
    address = np.array(addresses, np.int64)
    pairs = pair(size > 0, address)
    died = np.where(pairs.ends < 0, length, position[pairs.ends])
    freed_us = np.array([np.inf if tensor.freed_us is None else tensor.freed_us for tensor in held])
    died[: len(held)] = np.minimum(died[: len(held)], np.searchsorted(time_us[1:], freed_us) + 1)
    freed_at = np.where(pairs.ends < 0, -1, np.where(pairs.is_lost, _LOST, site[pairs.ends]))
    if is_host:
        freed_at[_overwritten(address[pairs.births], size[pairs.births], died == length)] = _LOST

    early = pairs.early_frees[:0] if is_host and census else pairs.early_frees
    blocks = Blocks(
        size=np.append(-size[early], size[pairs.births]),
        born=np.append(np.zeros(len(early), np.int64), position[pairs.births]),
        died=np.append(position[early], died),
        site=np.append(np.full(len(early), UNKNOWN_SITE), site[pairs.births]),
    )
    return blocks, np.append(site[early], freed_at)


def _overwritten(address: Ints, size: Ints, is_unfreed: Mask) -> list[int]:
    """The blocks with no free, inside which a later block begins."""
    order = np.argsort(address, kind="stable")
    rows = np.flatnonzero(is_unfreed & (address > 0))
    firsts, ends = np.searchsorted(address[order], (address[rows], address[rows] + size[rows]))
    return [
        row
        for row, first, end in zip(rows.tolist(), firsts, ends, strict=True)
        if order[first:end].max(initial=0) > row
    ]


def _add_totals(history: History, events: list[MemoryEvent], change: Ints, follows_totals: bool) -> None:
    """A device's total also counts the threads that are not profiled. The host's misses their frees, and so drifts."""
    total = np.array([event.allocated_bytes for event in events], np.int64)
    total = np.append(total[0] - change[0], total)
    unseen = total - history.live_bytes().astype(np.int64)
    history.unseen = unseen if follows_totals else np.full(history.length, max(unseen[0], 0))
    reserved = np.array([event.reserved_bytes or 0 for event in events], np.int64)
    history.reserved = np.append(reserved[0], reserved) if reserved.any() else None


def _add_steps(history: History, spans: _Spans) -> None:
    times_us = history.time_us[1:]
    if len(rows := spans.named([vocabulary.step_number(name) is not None for name in spans.names])):
        starts = np.searchsorted(times_us, spans.start_us[rows])
        history.step_starts = np.unique(np.append(starts, np.searchsorted(times_us, spans.end_us[rows[-1]], "right")))
        history.first_step = vocabulary.step_number(spans.names[spans.name[rows[0]]])
    elif len(rows := spans.named([name.startswith("Optimizer.step#") for name in spans.names])):
        rows = rows[spans.name[rows] == spans.name[rows[0]]]
        history.step_starts = np.unique(np.searchsorted(times_us, spans.end_us[rows], "right"))


def _end_lost_blocks(history: History) -> None:
    """The host reports no free on a thread that is not profiled, as when gloo drops the last hold on a tensor.

    That shows when the address is allocated again. The site's other unseen frees are then taken to be lost too, or
    they would look like a leak, and so are those of the copies that a collective makes for itself. Each such block is
    given the life of those at its site whose free was seen.
    """
    blocks, is_lost = history.blocks, (history.freed_at == _LOST) & (history.blocks.born > 0)
    history.freed_at[history.freed_at == _LOST] = -1
    in_collective = np.array([site.operator.startswith("c10d::") for site in history.sites])[blocks.site]
    is_lost |= in_collective & (history.freed_at < 0)
    step_end = next_of(history.step_starts, blocks.born - 1, history.length - 1) + 1
    for site in np.unique(blocks.site[is_lost]).tolist():
        own = blocks.site == site
        is_seen = own & (history.freed_at >= 0)
        unseen = own & ~is_seen
        end = np.where(
            in_collective[unseen], next_of(blocks.born[~own], blocks.born[unseen], history.length), step_end[unseen]
        )
        if is_seen.any():
            end = blocks.born[unseen] + int(np.median((blocks.died - blocks.born)[is_seen]))
        blocks.died[unseen] = np.minimum(blocks.died[unseen], end)


def _calls(history: History, spans: _Spans) -> list[ModuleCall]:
    classes = [module_class(name) for name in spans.names]
    rows = spans.named([name is not None for name in classes])
    firsts = np.searchsorted(history.time_us[1:], spans.start_us[rows]) + 1
    lasts = np.searchsorted(history.time_us[1:], spans.end_us[rows], "right")
    return [
        ModuleCall(shown(classes[name] or ""), shown(spans.names[name].partition(": ")[2]), first, last)
        for name, first, last in zip(spans.name[rows].tolist(), firsts.tolist(), lasts.tolist(), strict=True)
        if first <= last
    ]


def _add_failure(history: History, failure: MemoryEvent, spans: _Spans) -> None:
    position = int(np.searchsorted(history.time_us[1:], failure.time_us, "right"))
    history.failure = Failure(position, abs(failure.size_bytes), None, spans.sites([failure])[0])
    if history.length == 1 and failure.allocated_bytes:
        history.unseen = failure.allocated_bytes - history.live_bytes().astype(np.int64)
    if failure.reserved_bytes:  # the allocator has given back what it could since its last event
        history.reserved = np.zeros(history.length, np.int64) if history.reserved is None else history.reserved
        history.reserved[position] = failure.reserved_bytes
