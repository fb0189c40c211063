"""A device that waits for its host: because the host is slow to launch, or because it stops for the device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.confidence import host_advice, host_caveats
from rankwise.analysis.findings.evidence import chief_among, heaviest, largest_first, largest_pieces
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.labels import IDLE_DEVICE, Cost, Label
from rankwise.analysis.results import Cause, Confidence, Evidence, FindingKind
from rankwise.core.arrays import Floats, add_by, stacked
from rankwise.core.text import count, duration, percent, short_name

_FEWEST_KERNELS = 10  # in a step of a trace that was not filtered
_MOSTLY_DAMAGED = 0.4  # the share of the ranks' steps
_ONE_THING = 0.4  # the share of the host's time from which one label is named
_ATTAINABLE = 0.5  # graphs and fusion remove most launches, but not the rest of the host's work
_LABEL_LENGTH = 100

_GRAPHS = 'torch.compile(mode="reduce-overhead") or CUDA graphs'
_FIND_THE_CODE = (
    "Find the code behind that pause: record again with --stacks or with_stack=True, or wrap the suspects in "
    "torch.profiler.record_function. Then move it off the main thread, or run it less often."
)
_MOVE_THE_CODE = "Make that code cheaper, move it off the main thread, or let it run while the device has work queued."
_BESIDE_GRAPHS = (
    "Most kernels are launched as graphs already, so the time is in the code around them. Make that cheaper, or let "
    "it run while the device has work queued."
)
_AVOID_SYNCS = (
    'Find the calls with `rankwise ops`, or with torch.cuda.set_sync_debug_mode("warn"). Keep values on the device '
    "instead of calling .item() or .cpu() in the step, and copy from pinned memory with non_blocking=True."
)
_NO_SYNCS = Change(dropped=frozenset({Dependency.SYNC}))


class _HostTime(NamedTuple):
    """What no suspect explains of it, in the ledger's steps."""

    total_ns: float
    by_node: Floats
    chief: Label  # the one with most of it
    share: float  # that label's
    longest_ns: int  # of any single stretch
    evidence: Savings


def _host_time(ledger: Ledger) -> _HostTime:
    job = ledger.job
    on_the_host = (
        job.pieces_with_cost(Cost.HOST) if job.has_launches else job.pieces_where(lambda label: label == IDLE_DEVICE)
    )
    by_node, by_label, longest_ns, evidence = np.zeros(len(job.work)), np.zeros(len(job.labels)), 0, []
    for savings in ledger.all_of_in_blocks(on_the_host):
        add_by(by_node, job.pieces.node[savings.pieces], savings.amount)
        add_by(by_label, job.pieces.label[savings.pieces], np.maximum(savings.amount, 0))
        longest_ns = max(longest_ns, int(job.pieces.longest[savings.pieces].max(initial=0)))
        evidence.append(heaviest(job, savings))
    chief, share = chief_among(job, by_label)
    return _HostTime(
        total_ns=float(by_node.sum()),
        by_node=by_node,
        chief=chief,
        share=share,
        longest_ns=longest_ns,
        evidence=stacked(evidence),
    )


def find_launch_bound(ledger: Ledger) -> Iterator[Suspect]:
    job, study = ledger.job, ledger.study
    if not job.has_device or not (host := _host_time(ledger)).total_ns:
        return
    cells = int(ledger.present.sum())
    is_kernel = job.pieces_with_cost(Cost.COMPUTE) & ledger.piece_is_held
    calls = int(job.pieces.calls.sum(where=is_kernel))
    device_ns = int(job.pieces.time.sum(where=is_kernel))
    chief, share = host.chief, host.share
    ending = "."
    if share > _ONE_THING:
        ending = f"; {percent(share)} of the host's time is {short_name(chief.name, _LABEL_LENGTH)}."
    yield Suspect(
        kind=FindingKind.LAUNCH_BOUND,
        ranks=job.ranks,
        cause=Cause.HOST,
        claim=(
            f"The device waits for the host, which takes {duration(host.total_ns / cells / 1000)} "
            f"{ledger.per_step} to launch {count(calls // cells, 'kernel')} worth {duration(device_ns / cells / 1000)}"
            f"{ending}"
        ),
        advice=host_advice(study, _launch_advice(ledger, host)),
        evidence=largest_pieces(job, host.evidence, "among the host's longest stretches"),
        change=Change(host.by_node, instant_launches=True),
        blames=False,
        caveats=_launch_caveats(ledger, has_few_kernels=calls < _FEWEST_KERNELS * cells),
        # Any host is on the critical path just after a sync. That is the sync's fault, unless one pause is most of it.
        worth_if=ledger.without_named_costs + (NO_CHANGE if chief.is_pause and share > _ONE_THING else _NO_SYNCS),
        attainable=_ATTAINABLE,
    )


def _launch_caveats(ledger: Ledger, *, has_few_kernels: bool) -> tuple[Caveat, ...]:
    job = ledger.job
    caveats = list(host_caveats(ledger.study, Confidence.LOW))
    if not job.has_launches:
        text = "The traces hold no launches, so the host is blamed by elimination. Record CPU activity too."
        caveats.append(Caveat(Confidence.LOW, text))
    if has_few_kernels:
        caveats.append(Caveat(Confidence.LOW, "So few kernels suggest a filtered trace."))
    if (job.steps.lost_kernels | job.steps.lost_collectives)[:, ledger.steps.steady].mean() > _MOSTLY_DAMAGED:
        caveats.append(Caveat(Confidence.LOW, "Kernels are missing from the traces, so the device may not be idle."))
    return tuple(caveats)


def _launch_advice(ledger: Ledger, host: _HostTime) -> str:
    is_one_stretch = host.longest_ns > _ONE_THING * host.total_ns
    if host.share > _ONE_THING and (host.chief.is_pause or is_one_stretch):
        return _MOVE_THE_CODE if ledger.study.has_stacks or host.chief.is_event else _FIND_THE_CODE
    if ledger.uses_graphs:
        return _BESIDE_GRAPHS
    optimiser = "a fused optimiser, " if ledger.trains else ""
    return f"Launch less per step: {_GRAPHS}, {optimiser}or a larger batch."


def find_host_syncs(ledger: Ledger) -> Iterator[Suspect]:
    job, edges = ledger.job, ledger.job.edges
    syncs = np.flatnonzero((edges.link == Dependency.SYNC) & ledger.holds(job.nodes.step)[edges.target])
    syncs = syncs[np.argsort(edges.target[syncs], kind="stable")]
    if not len(syncs):
        return
    # A sync is an edge from the device's work to the host's next node. It blocks from the end of the node before that.
    began = job.nodes.end[edges.target[syncs] - 1]
    blocked = np.maximum(job.nodes.end[edges.source[syncs]] - began, 0)
    evidence = []
    for index in largest_first(blocked, most=2):
        node = int(edges.target[syncs[index]])
        evidence.append(
            Evidence(
                rank=job.ranks[job.node_row[node]],
                step=job.step_number(int(job.nodes.step[node])),
                event="a sync with the device",
                time_us=job.file_time_us(node, began[index]),
                duration_us=int(blocked[index]) / 1000,
                note="the host launches nothing meanwhile",
            )
        )
    number = max(round(len(syncs) / int(ledger.present.sum())), 1)
    how_often = "once" if number == 1 else f"{number:,} times"
    yield Suspect(
        kind=FindingKind.HOST_SYNC,
        ranks=ledger.ranks(np.unique(job.node_row[edges.target[syncs]])),
        cause=Cause.HOST,
        claim=(
            f"The host stops for the device {how_often} {ledger.per_step}, "
            "and the device then runs dry until the host has launched more."
        ),
        advice=host_advice(ledger.study, _AVOID_SYNCS),
        evidence=tuple(evidence),
        change=_NO_SYNCS,
        blames=False,
        caveats=host_caveats(ledger.study, Confidence.LOW),
        net_of=ledger.without_named_costs,
        attainable=_ATTAINABLE,
    )
