"""The findings that one device's history shows: a failed request, a leak and fragmentation.

Each is worded for `{who}`, which is filled in once the ranks with the same finding are known.
"""

from typing import NamedTuple

import numpy as np

from rankwise.allocations.history import History, Site
from rankwise.allocations.leaks import LEAST_STEPS, Leak
from rankwise.allocations.peak import Holder, by_category
from rankwise.allocations.replay import has_gone_on
from rankwise.allocations.results import Cause, FindingKind, MemoryFinding
from rankwise.core.arrays import Floats
from rankwise.core.confidence import Confidence
from rankwise.core.stacks import short_frame
from rankwise.core.text import count, listing, percent, size
from rankwise.records.memory_notes import Category

WHO = "\0"  # no text from a file has it, since all is made printable
_LARGEST_SEGMENT_ROUNDING = 20 << 20
_LEAST_OUTSIDE = 0.15  # of the device. CUDA's context and NCCL's buffers usually take less
_LEAST_UNUSED = 0.05  # of what is reserved, for it to be why a request failed
_LEAST_LEAKED = 0.05  # of what is live, likewise
_LEAST_WASTE, _LEAST_WASTE_BYTES = 0.2, 64e6  # for a finding where nothing failed
_STEPS_TO_BE_SURE = 16  # over fewer, a cache that is still filling looks the same as a leak

CATEGORY_NAMES = {
    Category.PARAMETERS: "parameters",
    Category.GRADIENTS: "gradients",
    Category.OPTIMIZER_STATE: "optimiser state",
    Category.ACTIVATIONS: "activations",
    Category.COMMUNICATION: "communication buffers",
    Category.TEMPORARIES: "temporaries",
    Category.OTHER: "other tensors",
    Category.UNATTRIBUTED: "unattributed",
}
_SHRINK = {
    Category.PARAMETERS: "Shard the model over more ranks, with FSDP or tensor parallelism.",
    Category.GRADIENTS: "Shard the gradients with FSDP, or under DDP set gradient_as_bucket_view=True.",
    Category.OPTIMIZER_STATE: "Shard the optimiser's state, with ZeroRedundancyOptimizer or FSDP.",
    Category.ACTIVATIONS: "Keep fewer activations: checkpoint the layers, or use a smaller micro-batch.",
    Category.COMMUNICATION: "Set gradient_as_bucket_view=True under DDP, or wrap smaller units under FSDP.",
    Category.TEMPORARIES: "Use a smaller micro-batch, or fused kernels such as fused=True in the optimiser.",
    Category.OTHER: "Look at the lines that hold the most, and free or move to the host what is not needed.",
    Category.UNATTRIBUTED: "To see what holds it, run the job under rankwise record --memory.",
}
_EXPAND = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that free pieces can be joined."
_STILL_FRAGMENTED = (
    "Expandable segments are already on. Each stream keeps its own free memory, so use fewer streams, and keep the "
    "sizes of batches alike."
)
_GRAPH_POOLS = "Most of it is in the pools of CUDA graphs. Capture fewer graphs, or let them share one pool."
_OUTSIDE = (
    "See with nvidia-smi whether another process is on the device, such as other ranks that touch cuda:0. If not, it "
    "is this process's own, such as NCCL's buffers for many process groups or another library's allocator."
)
_LIMIT = "Raise or remove the limit that torch.cuda.set_per_process_memory_fraction sets."
FIND_THE_LEAK = (
    "Find what keeps these tensors, such as a list, a cache or a running sum that was not detached. Keep loss.item() "
    "or tensor.detach() instead, or bound the cache."
)


class Room(NamedTuple):
    capacity_bytes: int | None  # the device's
    usable_bytes: int | None  # what the allocator can get of it


def room_of(history: History, told_bytes: int | None) -> Room:
    capacity_bytes, failure = told_bytes or history.capacity_bytes, history.failure
    if failure and failure.free_bytes is not None and history.reserved is not None:
        could_get = int(history.reserved[failure.position]) + failure.free_bytes
        return Room(capacity_bytes, min(could_get, capacity_bytes or could_get))
    return Room(capacity_bytes, capacity_bytes)


def main_parts(sizes: dict[Category, int], most: int = 3) -> str:
    """`24.1 GB activations, 4.0 GB parameters and 2.0 GB gradients`."""
    largest = sorted(
        (category for category in sizes if sizes[category] > 0.005 * sum(sizes.values())),
        key=lambda category: -sizes[category],
    )
    return listing([f"{size(sizes[category])} {CATEGORY_NAMES[category]}" for category in largest[:most]])


def _place(site: Site) -> str:
    if site.line:
        return f" at {short_frame(site.line)}" + (f" ({site.operator})" if site.operator else "")
    return f" for {site.operator}" if site.operator else f" in the {site.phase.name.lower()} pass" if site.phase else ""


def out_of_memory(
    history: History, live: Floats, holders: list[Holder], room: Room, leak: Leak | None
) -> MemoryFinding:
    """`holders` are those at the failure."""
    failure = history.failure
    assert failure
    requested, free, live_bytes = failure.requested_bytes, failure.free_bytes, int(live[failure.position])
    reserved = max(0 if history.reserved is None else int(history.reserved[failure.position]), live_bytes)
    unused, capacity = reserved - live_bytes, room.capacity_bytes
    # What the allocator once held, and could not have now, has since been taken by something else.
    taken = 0 if free is None or history.reserved is None else int(history.reserved.max()) - reserved - free
    outside = taken if capacity is None else capacity - reserved - (requested if free is None else free)
    sizes = by_category(holders)
    confidence = Confidence.HIGH
    if free is not None and free >= requested + _LARGEST_SEGMENT_ROUNDING:
        cause, advice = Cause.LIMIT, _LIMIT
        why = "The device had room, so the process is held to a part of it"
        confidence = Confidence.MEDIUM
    elif requested > (capacity or room.usable_bytes or requested):
        cause, advice = Cause.OVERSIZED_REQUEST, "Check the shapes at that line, or split that work into chunks."
        why = f"That one request is larger than all the {size(capacity or room.usable_bytes or 0)} that there is"
        confidence = Confidence.HIGH if capacity else Confidence.MEDIUM
    elif outside >= _LEAST_OUTSIDE * (capacity or reserved + outside) and outside + unused + (free or 0) >= requested:
        cause, advice = Cause.OUTSIDE_ALLOCATOR, _OUTSIDE
        why = f"The cause is memory outside PyTorch's allocator: at least {size(outside)} of the device"
    elif leak and leak.leaked_bytes >= _LEAST_LEAKED * live_bytes:
        cause, advice = Cause.LEAK, FIND_THE_LEAK
        why = f"The cause is a leak, from {short_frame(leak.lines[0][0])}, which has kept {size(leak.leaked_bytes)}"
    elif unused >= _LEAST_UNUSED * reserved and unused + (free or 0) >= requested:
        cause, advice = Cause.FRAGMENTATION, _against_fragmentation(history, unused)
        why = f"The cause is fragmentation: {size(unused)} was reserved and unused, but in pieces too small"
    else:
        cause, advice = Cause.LIVE_TENSORS, _SHRINK[max(sizes, key=sizes.__getitem__)]
        why = f"The cause is live tensors: {size(live_bytes)}" + (
            f", with {parts}" if (parts := main_parts(sizes)) else ""
        )
        if failure.site.in_loss:
            advice += " The request was for the logits' size, which rankwise.kernels.linear_cross_entropy avoids."
        if (holder := holders[0] if holders else None) and holder.category is Category.OTHER and holder.site.line:
            why += f". Of that, {size(holder.size_bytes)} is from {short_frame(holder.site.line)}"
            why += ", which may be a leak: too few steps show to tell" if history.step_count < LEAST_STEPS else ""
        confidence = Confidence.HIGH if capacity else Confidence.MEDIUM
    evidence = [f"{size(live_bytes)} was live of {size(reserved)} reserved, which leaves {size(unused)} unused."]
    if capacity is None and room.usable_bytes and cause is not Cause.LIMIT:
        evidence.append(
            f"PyTorch could get {size(room.usable_bytes)} in all. The file does not give the device's size: if that is "
            "much more, something else holds the rest, and --capacity will show it."
        )
    if has_gone_on(history):
        evidence.append("The job caught the error and went on.")
    with_free = "" if free is None else f" with {size(free)} free"
    return MemoryFinding(
        kind=FindingKind.OUT_OF_MEMORY,
        ranks=(),
        summary=f"{WHO} ran out of memory, asking for {size(requested)}{_place(failure.site)}{with_free}. {why}.",
        advice=advice,
        confidence=confidence,
        size_bytes=requested,
        device=history.device,
        line=failure.site.line or None,
        evidence=tuple(evidence),
        cause=cause,
        requested_bytes=requested,
        free_bytes=free,
        live_bytes=live_bytes,
        reserved_bytes=reserved,
    )


def _against_fragmentation(history: History, unused_bytes: int) -> str:
    if history.private_bytes > unused_bytes / 2:
        return _GRAPH_POOLS
    return _STILL_FRAGMENTED if history.is_expandable else _EXPAND


def steps_left(bytes_per_step: float, peak_bytes: float, usable_bytes: int | None) -> tuple[int | None, str]:
    """With the sentence that says so."""
    if not usable_bytes:
        return (
            None,
            f"The peak doubles in {count(round(peak_bytes / bytes_per_step), 'step')}.",
        )
    left = int(max(usable_bytes - peak_bytes, 0) / bytes_per_step)
    return (
        left,
        f"The {size(usable_bytes)} will be full in about {count(left, 'step')}." if left else "The memory is full.",
    )


def leak_finding(history: History, leak: Leak, peak_bytes: int, room: Room) -> MemoryFinding:
    (line, _), others = leak.lines[0], leak.lines[1:]
    left, until_full = steps_left(leak.bytes_per_step, peak_bytes, room.usable_bytes)
    if history.failure and not has_gone_on(history):
        left, until_full = 0, "The memory is full."
    rest = f" and {count(len(others), 'other line' if leak.has_line else 'other place')}" if others else ""
    evidence = [
        f"It grew steadily over the last {count(leak.steps, 'step')}, and holds {size(leak.leaked_bytes)} or more."
    ]
    evidence += [f"{name}: {size(pace)} a step." for name, pace in leak.lines[:4] if others]
    if leak.steps < _STEPS_TO_BE_SURE:
        evidence.append("A cache that takes more steps than these to fill would look the same.")
    if left is None:
        evidence.append("For the steps that are left, give the memory's size with --capacity.")
    if not history.steps_are_marked:
        evidence.append("No steps are marked, so each turn of the job's outermost loop was taken for one.")
    is_sure = leak.steps >= _STEPS_TO_BE_SURE and history.steps_are_marked and history.has_baseline
    return MemoryFinding(
        kind=FindingKind.LEAK,
        ranks=(),
        summary=(
            f"Memory leaks on {WHO}, by {size(leak.bytes_per_step)} a step, from {short_frame(line)}{rest}. "
            f"{until_full}"
        ),
        advice=FIND_THE_LEAK + ("" if leak.has_line else " For the line, record with rankwise record --memory."),
        confidence=Confidence.HIGH if is_sure else Confidence.MEDIUM,
        size_bytes=leak.leaked_bytes,
        device=history.device,
        line=line if leak.has_line else None,
        evidence=tuple(evidence),
        bytes_per_step=leak.bytes_per_step,
        steps_left=left,
    )


def fragmentation(history: History, live: Floats) -> MemoryFinding | None:
    """Memory that is merely cached is no fault. It counts if the allocator grew in spite of it, or cannot return it."""
    if history.reserved is None:
        return None
    reserved, peak_bytes = int(history.reserved.max()), int(live.max())
    waste = reserved - peak_bytes
    least = max(_LEAST_WASTE * reserved, _LEAST_WASTE_BYTES)
    growth, unused = np.diff(history.reserved), (history.reserved - live)[:-1]
    needless = int(growth[(growth > 0) & (unused >= growth)].sum())
    if waste < least or max(needless, history.split_bytes) < least:
        return None
    if needless >= least:
        confidence = Confidence.HIGH
        evidence = f"The allocator took {size(needless)} from the device at times when it had enough unused."
    else:
        confidence = Confidence.MEDIUM if history.step_count else Confidence.LOW
        evidence = f"{size(history.split_bytes)} is free inside segments that are partly in use."
        evidence += "" if history.step_count else " That is normal between steps, and the file shows no whole step."
    return MemoryFinding(
        kind=FindingKind.FRAGMENTATION,
        ranks=(),
        summary=(
            f"Memory {'may be' if confidence is Confidence.LOW else 'is'} fragmented on {WHO}: {size(reserved)} is "
            f"reserved for at most {size(peak_bytes)} of tensors, which wastes {percent(waste / reserved)}."
        ),
        advice=_against_fragmentation(history, waste),
        confidence=confidence,
        size_bytes=waste,
        device=history.device,
        evidence=(evidence,),
        live_bytes=peak_bytes,
        reserved_bytes=reserved,
    )


def fragmentation_at(failure: MemoryFinding) -> MemoryFinding:
    """Where it made a request fail, it is a finding however little it wastes."""
    assert failure.reserved_bytes is not None
    assert failure.live_bytes is not None
    unused = failure.reserved_bytes - failure.live_bytes
    return MemoryFinding(
        kind=FindingKind.FRAGMENTATION,
        ranks=(),
        summary=f"Memory is fragmented on {WHO}: {size(unused)} was reserved and unused when a request failed.",
        advice=failure.advice,
        confidence=failure.confidence,
        size_bytes=unused,
        device=failure.device,
        live_bytes=failure.live_bytes,
        reserved_bytes=failure.reserved_bytes,
    )
