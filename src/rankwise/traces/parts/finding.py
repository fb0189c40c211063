"""Finds a rank's parts in collectives, and ties each to the host call that describes it.

A part is a kernel (`device_parts`) or an annotation on one of gloo's threads (`gloo_parts`). This module joins the two
lists, and makes one part of the events that belong to one collective.
"""

import numpy as np

from rankwise.core.collectives import POINT_TO_POINT, Kind, kind_of
from rankwise.traces.columns import CommSpec, Events, Role, TraceParts
from rankwise.traces.header import Header
from rankwise.traces.parts.comm_args import NO_COMM_ARGS, CommArgs, is_no_float_sum
from rankwise.traces.parts.device_parts import device_parts
from rankwise.traces.parts.gloo_parts import gloo_parts
from rankwise.traces.parts.part_events import PartEvent, enclosing


def find_parts(
    events: Events,
    args: dict[int, CommArgs],
    header: Header,
    *,
    is_whole: bool,
    described: dict[int, list[CommSpec]] | None = None,
) -> TraceParts:
    """`args` is by row. `is_whole` says that the file was read to the end of its events.

    `described` has, by row, the kernels whose parts the reader knows from something other than PyTorch's events.
    """
    on_host, lost_calls = gloo_parts(events, args, header, is_whole=is_whole)
    first_kernels = _first_kernels(events, args)
    last_kernels = {first: later for later, first in first_kernels.items()}
    on_device = [part for part in device_parts(events, args, header, described or {}) if part.row not in first_kernels]
    parts, batch_copies = _join_batches(events, [*on_device, *on_host])

    spec_ids: dict[CommSpec, int] = {}
    spec = [spec_ids.setdefault(part.spec, len(spec_ids)) for part in parts]
    all_reduces = (part for part in parts if part.spec.kind is Kind.ALL_REDUCE and part.call >= 0)
    other_reductions = [part.call for part in all_reduces if is_no_float_sum(args.get(part.row, NO_COMM_ARGS))]
    return TraceParts(
        row=np.array([part.row for part in parts], np.int64),
        last_row=np.array([last_kernels.get(part.row, part.row) for part in parts], np.int64),
        call=np.array([part.call for part in parts], np.int64),
        spec=np.array(spec, np.int64),
        seq=np.array([part.seq for part in parts], np.int64),
        channel=np.array([part.channel for part in parts], np.int64),
        specs=list(spec_ids),
        absorbed=np.array([*batch_copies, *first_kernels], np.int64),
        lost_calls=np.array(lost_calls, np.int64),
        other_reductions=np.array(other_reductions, np.int64),
    )


def _first_kernels(events: Events, args: dict[int, CommArgs]) -> dict[int, int]:
    """For each kernel that only continues a collective, the row of that collective's first kernel.

    One call may put several kernels on its stream. With copy engines, RCCL signals, copies and signals again. Kernels
    are one collective's if they were launched inside one annotation or, failing that, have one sequence number.
    """
    kernels = events.rows(Role.COMM)
    notes = enclosing(events, Role.COMM_NOTE, events.launch[kernels])
    latest: dict[int, tuple[object, int]] = {}  # by stream: what identifies its latest collective, and its first row
    first_kernels = {}
    for row, stream, note in zip(kernels.tolist(), events.lane[kernels].tolist(), notes.tolist(), strict=True):
        kernel_args = args[row]
        is_numbered = kernel_args.seq is not None and kind_of(str(kernel_args.collective)) not in POINT_TO_POINT
        identity = (note, kernel_args) if note >= 0 or is_numbered else None
        previous, first = latest.get(stream, (None, row))
        if identity is not None and identity == previous:
            first_kernels[row] = first
        else:
            latest[stream] = (identity, row)
    return first_kernels


def _join_batches(events: Events, parts: list[PartEvent]) -> tuple[list[PartEvent], list[int]]:
    """The parts with each batch's on one row, and the rows that this leaves without a part.

    Some writers show a batch as one event per send and recv, all with the same start and end. Kernels that were
    launched apart are no batch: in a large job, some of those have the same times by chance.
    """
    first_rows: dict[tuple[int, int, int], int] = {}  # by start, end and launch
    joined = []
    copies = set()
    for part in parts:
        row = part.row
        if part.spec.kind in POINT_TO_POINT and events.role[row] == Role.COMM:
            row = first_rows.setdefault((int(events.start[row]), int(events.end[row]), int(events.launch[row])), row)
        if row != part.row:
            copies.add(part.row)
        joined.append(part._replace(row=row))
    return joined, sorted(copies)
