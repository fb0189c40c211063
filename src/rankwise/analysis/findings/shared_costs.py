"""Costs that slow all ranks alike, or that show in one rank's trace. Each gain is an upper bound."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.evidence import longest_transfers, piece_evidence, share_evidence
from rankwise.analysis.findings.ledger import Ledger, Relief
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.dependencies import Link
from rankwise.analysis.rank.labels import IDLE_DEVICE, Cost
from rankwise.analysis.results import Cause, Confidence, Evidence, FindingKind
from rankwise.analysis.study import Study
from rankwise.core.arrays import Mask, median, sum_by
from rankwise.core.collectives import Kind
from rankwise.core.text import count, duration, numbered, percent, short_name, size

# Up to about this size, NCCL's time is latency and not bandwidth.
_SMALL_BYTES = 256 * 1024
_MANY_SMALL = 16
_TINY_BYTES = 4096  # no bucket or dtype matters to these


def find_shared_costs(ledger: Ledger, explained: Change) -> Iterator[Suspect]:
    """`explained` is what the findings about particular ranks have already accounted for."""
    job = ledger.job
    yield from _activity(ledger, Cost.DATA_LOADING, FindingKind.INPUT_BOUND, Cause.DATA_LOADING, "Waiting for input")
    yield from _activity(ledger, Cost.COMPILE, FindingKind.RECOMPILE, Cause.COMPILE, "Compiling")
    yield from _activity(ledger, Cost.CHECKPOINT, FindingKind.CHECKPOINT_STALL, Cause.CHECKPOINT, "Saving checkpoints")
    yield from _communication(ledger.study, explained)
    named = job.costing(Cost.DATA_LOADING, Cost.COMPILE, Cost.CHECKPOINT, Cost.GC)
    others = explained + ledger.change(_all_of(ledger, named))
    if job.has_device:
        yield from _launch_bound(ledger, others)
        yield from _host_sync(job, others)
    if ledger.study.layout.stage:
        yield _bubble(job, others, max(ledger.study.layout.stage) + 1)


def _all_of(ledger: Ledger, wanted: Mask) -> Relief:
    pieces = np.flatnonzero(wanted & (ledger.job.nodes.step[ledger.job.pieces.node] >= 0))
    return Relief(pieces, ledger.left[pieces])


def _largest(job: Job, relief: Relief, note: str) -> tuple[Evidence, ...]:
    weight = relief.amount / np.where(job.steps.opens[job.nodes.step[job.pieces.node[relief.pieces]]], 4, 1)
    return tuple(piece_evidence(job, int(relief.pieces[each]), note) for each in np.argsort(-weight, kind="stable")[:2])


def _activity(ledger: Ledger, cost: Cost, kind: FindingKind, cause: Cause, what: str) -> Iterator[Suspect]:
    job = ledger.job
    relief = _all_of(ledger, job.costing(cost))
    if not relief.amount.any():
        return
    node = job.pieces.node[relief.pieces]
    spent = job.by_row_and_step(job.node_row[node], job.nodes.step[node], relief.amount)
    struck = spent > 0.1 * spent.max()
    rows, steps = np.flatnonzero(struck.any(1)).tolist(), struck.any(0)
    who = "every rank" if len(rows) == len(job.ranks) > 1 else numbered("rank", (job.ranks[row] for row in rows))
    when = job.per_step if steps.all() else f"in {numbered('step', job.steps.number[steps].tolist())}"
    caveats = []
    rare = 2 * steps.sum() < len(steps) if kind is FindingKind.INPUT_BOUND else not steps.all()
    if rare:
        text = "The gain is averaged over the recorded steps. Over a whole run it depends on how often this happens."
        caveats.append(Caveat(Confidence.MEDIUM, text))
    if kind is FindingKind.RECOMPILE and job.steps.number[steps].max() <= 1:
        caveats.append(Caveat(Confidence.LOW, "This may be the first compilation. Record later steps to be sure."))
    yield Suspect(
        kind=kind,
        rows=rows,
        cause=cause,
        change=ledger.change(relief),
        claim=f"{what} takes {duration(float(spent[struck].mean()) / 1000)} {when} on {who}.",
        advice=advice.LOADER_RESTARTS if rare and kind is FindingKind.INPUT_BOUND else advice.BY_KIND[kind],
        evidence=_largest(job, relief, "the training thread does nothing else meanwhile"),
        caveats=tuple(caveats),
        sporadic=not steps.all() and kind is not FindingKind.INPUT_BOUND,
    )


def _communication(study: Study, explained: Change) -> Iterator[Suspect]:
    job = study.job
    collectives, shares = job.collectives, job.shares
    inside = collectives.step >= 0
    if not inside.any():
        return
    cells = int(job.steps.present.sum())
    partial = collectives.transfer[inside & ~collectives.complete].sum() > 0.1 * collectives.transfer[inside].sum()
    text = "Without every member's trace, time in a collective may be waiting for a late rank."
    caveats = (Caveat(Confidence.MEDIUM, text),) if partial else ()
    small = inside & (collectives.size_bytes <= _SMALL_BYTES) & ~job.of_kind(Kind.SEND, Kind.BARRIER)
    everything = job.transfers(inside)
    everything -= np.clip(explained.saved, 0, everything)
    per_step = int(small[shares.collective].sum()) // cells
    if per_step >= _MANY_SMALL:
        yield Suspect(
            kind=FindingKind.SMALL_COLLECTIVES,
            rows=np.unique(shares.row[small[shares.collective]]).tolist(),
            cause=None,
            change=Change(np.minimum(job.transfers(small), everything)),
            claim=(
                f"Each rank runs {count(per_step, 'small collective')} {job.per_step}, typically "
                f"{size(median(collectives.size_bytes[small]))} in "
                f"{duration(median(collectives.transfer[small]) / 1000)}, which is latency and not bandwidth."
            ),
            advice=advice.BY_KIND[FindingKind.SMALL_COLLECTIVES],
            evidence=longest_transfers(job, small, "of transfer"),
            caveats=caveats,
        )
    by_kind = sum_by(collectives.kind[inside], collectives.transfer[inside], 0)
    chief = inside & (collectives.kind == by_kind.argmax())
    kind = KINDS[int(by_kind.argmax())]
    name = "sends and recvs" if kind is Kind.SEND else kind
    span_ns, _, exposed_ns, *_ = np.sum([summary.split.whole for summary in study.summaries], 0)
    evidence = longest_transfers(job, chief, "of transfer, or of waiting" if partial else "of transfer")
    usual = advice.EXPOSED_SENDS if kind is Kind.SEND else advice.BY_KIND[FindingKind.EXPOSED_COMMUNICATION]
    yield Suspect(
        kind=FindingKind.EXPOSED_COMMUNICATION,
        rows=np.unique(shares.row).tolist(),
        cause=None,
        change=Change(everything),
        claim=(
            f"Communication is exposed for {percent(exposed_ns / max(span_ns, 1))} of the time, waits included. "
            f"Transfers take {duration(everything.sum() / cells / 1000)} {job.per_step}"
            + ("." if kind is Kind.UNKNOWN else f", {'all in' if chief.sum() == inside.sum() else 'led by'} {name}.")
        ),
        advice=advice.EXPOSED_LATENCY if (collectives.size_bytes[chief] <= _TINY_BYTES).all() else usual,
        evidence=evidence,
        caveats=caveats,
    )


def _launch_bound(ledger: Ledger, others: Change) -> Iterator[Suspect]:
    job = ledger.job
    wanted = job.costing(Cost.HOST)
    caveats = []
    if not job.has_launches:
        wanted &= np.array([label == IDLE_DEVICE for label in job.labels], bool)[job.pieces.label]
        text = "The traces hold no launches, so the host is blamed by elimination. Record CPU activity too."
        caveats.append(Caveat(Confidence.LOW, text))
    relief = _all_of(ledger, wanted)
    if not relief.amount.any():
        return
    cells = int(job.steps.present.sum())
    kernels = _all_of(ledger, job.costing(Cost.COMPUTE)).pieces
    calls, device_ns = int(job.pieces.calls[kernels].sum()), int(job.pieces.time[kernels].sum())
    by_label = sum_by(job.pieces.label[relief.pieces], relief.amount, 0)
    chief, share = job.labels[int(by_label.argmax())][1], by_label.max() / by_label.sum()
    if calls < 10 * cells:
        caveats.append(Caveat(Confidence.LOW, "So few kernels suggest a filtered trace."))
    is_pause = share > 0.4 and (
        job.labels[int(by_label.argmax())].is_pause or job.pieces.longest[relief.pieces].max() > 0.4 * by_label.sum()
    )
    yield Suspect(
        kind=FindingKind.LAUNCH_BOUND,
        rows=list(range(len(job.ranks))),
        cause=Cause.HOST,
        change=ledger.change(relief) + Change(instant_launches=True),
        claim=(
            f"The device waits for the host, which takes {duration(relief.amount.sum() / cells / 1000)} {job.per_step} "
            f"to launch {count(calls // cells, 'kernel')} worth {duration(device_ns / cells / 1000)}"
            + (f"; {percent(share)} of the host's time is {short_name(chief, 70)}." if share > 0.4 else ".")
        ),
        advice=advice.ONE_PAUSE if is_pause else advice.BY_KIND[FindingKind.LAUNCH_BOUND],
        evidence=_largest(job, relief, "among the host's longest stretches"),
        caveats=tuple(caveats),
        worth_if=others + Change(dropped=frozenset({Link.SYNC})),
    )


def _host_sync(job: Job, others: Change) -> Iterator[Suspect]:
    edges = job.edges
    syncs = np.flatnonzero((edges.link == Link.SYNC) & (job.nodes.step[edges.target] >= 0))
    if not len(syncs):
        return
    began = job.nodes.end[edges.target[syncs] - 1]
    blocked = np.maximum(job.nodes.end[edges.source[syncs]] - began, 0)
    cells = int(job.steps.present.sum())
    evidence = []
    for index in np.argsort(-blocked, kind="stable")[:2].tolist():
        node = int(edges.target[syncs[index]])
        place = (job.ranks[job.node_row[node]], job.step_number(int(job.nodes.step[node])))
        times = (job.file_time_us(node, began[index]), int(blocked[index]) / 1000)
        evidence.append(Evidence(*place, "a sync with the device", *times, "the host launches nothing meanwhile"))
    number = max(round(len(syncs) / cells), 1)
    yield Suspect(
        kind=FindingKind.HOST_SYNC,
        rows=np.unique(job.node_row[edges.target[syncs]]).tolist(),
        cause=Cause.HOST,
        change=Change(dropped=frozenset({Link.SYNC})),
        claim=(
            f"The host stops for the device {'once' if number == 1 else f'{number:,} times'} {job.per_step}, "
            "and the device then runs dry until the host has launched more."
        ),
        advice=advice.BY_KIND[FindingKind.HOST_SYNC],
        evidence=tuple(evidence),
        given=others,
    )


def _bubble(job: Job, others: Change, stages: int) -> Suspect:
    shares = job.shares
    waits = np.where(job.of_kind(Kind.SEND)[shares.collective] & (shares.step >= 0), shares.wait, 0)
    longest = int(np.where(job.steps.opens[shares.step], waits // 4, waits).argmax())
    return Suspect(
        kind=FindingKind.PIPELINE_BUBBLE,
        rows=list(range(len(job.ranks))),
        cause=None,
        change=Change(dropped=frozenset({Link.POINT_TO_POINT})),
        claim=f"The pipeline's {stages} stages stand idle while it fills and drains.",
        advice=advice.BY_KIND[FindingKind.PIPELINE_BUBBLE],
        evidence=(share_evidence(job, longest, f"waits {duration(waits[longest] / 1000)} for a neighbouring stage"),),
        given=others,
    )
