"""Says what an export lacks, what is lost without it, and how to record all of it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.core.text import count
from rankwise.traces.columns import DEVICE_ROLES, Events, Role
from rankwise.traces.header import Header
from rankwise.traces.nsight.copies import EXPORT_OPTIONS
from rankwise.traces.nsight.database import CALLS, RANGES
from rankwise.traces.nsight.nccl import is_operation
from rankwise.traces.nsight.numbering import NsightRank
from rankwise.traces.nsight.spans import WHOLE_GRAPH, ProcessSpans

PROFILE_COMMAND = (
    "nsys profile --trace=cuda,nvtx --pytorch=autograd-shapes-nvtx,functions-trace --cuda-graph-trace=node"
)
# With more of the device's time than this in whole graphs, the waits inside them could outweigh any finding.
_MOST_IN_WHOLE_GRAPHS = 0.02


def with_gaps(header: Header, spans: ProcessSpans, events: Events, rank: NsightRank) -> Header:
    """The header, with its notes and with any reason to withhold a verdict."""
    has_whole_graphs = _has_whole_graphs(events)
    notes, obstacle, doubt = [], None, None
    if gaps := list(_gaps(spans, events, has_whole_graphs)):
        notes.append(
            f"The Nsight export has {'; and '.join(gaps)}. To have it all, record with `{PROFILE_COMMAND}`, and export "
            f"with `nsys {' '.join(EXPORT_OPTIONS)}`."
        )
    if has_whole_graphs:
        obstacle = (
            "the CUDA graphs were recorded whole, which hides the waits in them. Record with --cuda-graph-trace=node"
        )
    if rank.is_order_guessed:
        notes.append("The exports do not give the ranks' numbers, so those go by host name and then by device.")
    if rank.is_size_guessed and len(events.rows(Role.COMM)):
        notes.append(
            f"No export gives the job's size, so it is taken to be {count(rank.world_size, 'rank')}. If other hosts "
            "took part, name their exports too: a wait for a missing rank would pass for transfer time."
        )
        doubt = (
            "none of these ranks is late, but no export says that the job has no others. "
            "Set WORLD_SIZE to its number of ranks when you record"
        )
    return replace(header, notes=tuple(notes), obstacle=obstacle, doubt=doubt)


def _has_whole_graphs(events: Events) -> bool:
    """Whether much of the work is in graphs that were recorded whole, which is Nsight's default."""
    work = events.rows(*DEVICE_ROLES)
    length = (events.end - events.start)[work]
    is_graph = np.array([name.startswith(WHOLE_GRAPH) for name in events.names], bool)[events.name[work]]
    return bool(length[is_graph].sum() > _MOST_IN_WHOLE_GRAPHS * length.sum())


def _gaps(spans: ProcessSpans, events: Events, has_whole_graphs: bool) -> Iterator[str]:
    if not len(events.rows(*DEVICE_ROLES)):
        yield "no kernels, so it shows the host alone"
    elif not spans.row_counts[CALLS]:
        yield "no CUDA calls, so no kernel is tied to a step or an operator"
    if has_whole_graphs:
        yield "only whole CUDA graphs, so the kernels and collectives in them are unseen"
    if not spans.row_counts[RANGES]:
        yield "no NVTX ranges, so no steps or operators"
    elif not len(events.rows(Role.OPERATOR)):
        yield "no PyTorch operators, so nothing says what the work is for"
    elif not spans.has_shapes:
        yield "no shapes, so operators have no rates"
    kernels = {events.names[name] for name in np.unique(events.name[events.role == Role.COMM]).tolist()}
    operations = [call for calls in spans.nccl_calls.values() for call in calls if is_operation(call.name)]
    has_payloads = any(call.fields for call in operations)
    if any(kernel.startswith("nccl") for kernel in kernels) and not has_payloads:
        yield "no NCCL payloads, so collectives have no sizes or bandwidth, and their groups and peers are inferred"
