"""Changes when gradients are reduced: in other buckets, or as soon as they are ready."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from rankwise.analysis.plan.passes import Passes
from rankwise.analysis.plan.program import JUST_AFTER, Call, Gradients, UnsupportedError
from rankwise.analysis.plan.schedules import order_of
from rankwise.analysis.plan.segments import Segment
from rankwise.core.arrays import Floats
from rankwise.core.collectives import Kind

_MIB = 1 << 20  # DDP's `bucket_cap_mb` counts these
# Without shapes, the gradients are taken to be this many, all of one size.
_ASSUMED_GRADIENTS = 256
_MOST_BYTES_RATIO = 4.1  # between the gradients and their buckets, which a hook may compress or widen
_SAME_SIZE = 0.05  # buckets within this share of the recorded ones are those
_BLOCKING_SHARE = 0.15  # of the way to the next bucket
_LATE_SHARE = 0.98  # reductions that are all issued after this share of their pass do not overlap it


def with_buckets(passes: Passes, bucket_mb: float, lean: int) -> Passes:
    reductions = [call for segment in passes.segments.values() for call in segment.reductions]
    if any(call.message.kind is Kind.REDUCE_SCATTER for call in reductions):
        raise UnsupportedError(
            "This job reduce-scatters its gradients, as FSDP does, and has no DDP buckets. The size of its units is "
            "set by which modules are wrapped."
        )
    if not reductions:
        raise UnsupportedError(
            "This job all-reduces no gradients during its backward pass, so it has no DDP buckets. If it reduces them "
            "afterwards, add --overlap data."
        )
    if any(np.isnan(call.message.size_bytes) for call in reductions):
        raise UnsupportedError("The traces do not give the buckets' sizes. Record with record_shapes=True.")
    segments = {work: _in_buckets(segment, bucket_mb * _MIB, lean) for work, segment in passes.segments.items()}
    return replace(passes, segments=segments)


def shows_gradients(passes: Passes) -> bool:
    return all(_has_gradients(segment) for segment in passes.segments.values() if segment.reductions)


def _has_gradients(segment: Segment) -> bool:
    """Whether the trace gives the sizes of the gradients that the segment reduces."""
    reduced, recorded = _sizes(segment.reductions).sum(), segment.gradients.size_bytes.sum()
    return bool(recorded / _MOST_BYTES_RATIO < reduced < recorded * _MOST_BYTES_RATIO)


def _sizes(calls: list[Call]) -> Floats:
    return np.array([call.message.size_bytes for call in calls])


def _in_buckets(segment: Segment, cap_bytes: float, lean: int) -> Segment:
    """As DDP does it: gradients fill a bucket in the order in which they become ready, until it is at its cap."""
    recorded = segment.reductions
    if not recorded:
        return segment
    gradients = segment.gradients if _has_gradients(segment) else _assumed_gradients(recorded, lean)
    on_the_wire = _sizes(recorded).sum() / gradients.size_bytes.sum()
    last = recorded[-1]
    after_ready = np.maximum(last.issued - gradients.ready[-1], 0)
    # The link's time is linear in the size, so the mean bucket has the mean time.
    usual = last._replace(
        recorded=last.recorded._replace(size_bytes=float(np.mean([call.recorded.size_bytes for call in recorded]))),
        lead=np.mean([call.lead for call in recorded], axis=0),
        transfer=np.mean([call.transfer for call in recorded], axis=0),
    )
    blocks = len(recorded) > 1 and all(_blocks(call, following) for call, following in pairwise(recorded))
    buckets, filled = [], 0.0
    for index, size_bytes in enumerate(gradients.size_bytes.tolist()):
        filled += size_bytes
        if filled >= cap_bytes or index == len(gradients.size_bytes) - 1:
            issued = np.minimum(gradients.ready[index] + after_ready, last.issued)
            bucket = usual._replace(message=last.message._replace(size_bytes=filled * on_the_wire), issued=issued)
            buckets.append(bucket._replace(needed=issued + JUST_AFTER, needed_by_update=False) if blocks else bucket)
            filled = 0
    is_as_recorded = len(buckets) == len(recorded) and np.allclose(_sizes(buckets), _sizes(recorded), rtol=_SAME_SIZE)
    return segment if is_as_recorded else _with_reductions(segment, buckets)


def _blocks(call: Call, following: Call) -> bool:
    """Whether the rank stops for it straight away. On a CPU it may also stop later, for want of a free core."""
    soon = call.issued.mean() + _BLOCKING_SHARE * (following.issued - call.issued).mean() + 2 * JUST_AFTER
    return bool(call.waited_for and not call.needed_by_update and call.needed.mean() <= soon)


def _assumed_gradients(recorded: list[Call], lean: int) -> Gradients:
    """Bytes become ready at an even pace from one bucket to the next. In the slow reading, no bucket can be split."""
    sizes, issued = _sizes(recorded), np.array([call.issued for call in recorded])
    if lean > 0:
        return Gradients(sizes, issued)
    count = max(_ASSUMED_GRADIENTS, 8 * len(recorded))
    bucket = np.interp(
        np.arange(1, count + 1) / count, np.append(0, np.cumsum(sizes) / sizes.sum()), range(len(sizes) + 1)
    )
    whole = np.minimum(bucket.astype(int), len(sizes) - 1)
    bounds = np.concatenate([np.zeros_like(issued[:1]), issued])
    ready = bounds[whole] + (bucket - whole)[:, None, None] * (bounds[whole + 1] - bounds[whole])
    return Gradients(np.full(count, sizes.sum() / count), ready)


def _with_reductions(segment: Segment, reductions: list[Call]) -> Segment:
    others = [call for call in segment.calls if not call.carries_gradients]
    return replace(segment, calls=tuple(sorted([*reductions, *others], key=lambda call: call.issued.mean())))


def with_data_overlapped(passes: Passes) -> Passes:
    """Each reduction is issued once its gradients are ready, and needed only by the update. Gathers run one ahead."""
    segments, frames = dict(passes.segments), list(passes.frames)
    for stage, frame in enumerate(frames):
        last = order_of(passes.shape, stage)[-1]
        late = [call._replace(needed_by_update=True).moved(segments[last].length) for call in frame.epilogue.reductions]
        segments[last] = replace(segments[last], calls=(*segments[last].calls, *late))
        frames[stage] = replace(frame, epilogue=_with_reductions(frame.epilogue, []))
    segments = {work: _with_gathers_prefetched(_overlapped(segment)) for work, segment in segments.items()}
    return replace(passes, segments=segments, frames=tuple(frames))


def _overlapped(segment: Segment) -> Segment:
    calls = segment.reductions
    if not calls:
        return segment
    if calls[0].issued.mean() > _LATE_SHARE * segment.length.mean():
        calls = [call._replace(issued=ready) for call, ready in zip(calls, _ready_for(segment, calls), strict=True)]
    for index, call in enumerate(calls):
        needed = (
            np.maximum(call.needed, 2 * JUST_AFTER)
            if call.needed_by_update
            else np.full_like(call.issued, 2 * JUST_AFTER)
        )
        calls[index] = call._replace(needed=needed, needed_by_update=True, waited_for=False)
    return _with_reductions(segment, calls)


def _ready_for(segment: Segment, calls: list[Call]) -> Floats:
    """By call: where enough gradients for it are ready."""
    sizes = np.nan_to_num(_sizes(calls), nan=1)
    share = np.cumsum(sizes) / sizes.sum()
    if not _has_gradients(segment):
        return np.asarray(share[:, None, None] * segment.length)
    size_bytes, ready = segment.gradients
    index = np.searchsorted(np.cumsum(size_bytes) / size_bytes.sum(), share - 1e-9)
    return np.asarray(np.minimum(ready[index], segment.length))


def _with_gathers_prefetched(segment: Segment) -> Segment:
    """Each all-gather of weights is issued, at the latest, as the rank begins to use those of the one before."""
    calls, previous = list(segment.calls), None
    for index, call in enumerate(calls):
        if call.joins_replicas and call.message.kind is Kind.ALL_GATHER:
            if previous and previous.message.group == call.message.group:
                calls[index] = call._replace(issued=np.minimum(call.issued, previous.needed), follows_previous=False)
            previous = call
    return replace(segment, calls=tuple(sorted(calls, key=lambda call: call.issued.mean())))
