"""Transfers that compute does not hide: many small ones, or all of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import longest_transfers
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Confidence, FindingKind
from rankwise.core.arrays import Floats, Mask, median, sum_by
from rankwise.core.collectives import Kind
from rankwise.core.text import count, duration, percent, size

# Up to about this size, NCCL's time is latency and not bandwidth.
_SMALL_BYTES = 256 * 1024
_MANY_SMALL = 16  # on one rank in one step
_TINY_BYTES = 4096  # no bucket or dtype matters to these
_MOSTLY_SMALL = 0.7  # small collectives with this share of the gain leave nothing more to say
_SOME_MEMBERS_MISSING = 0.1  # the share of the transfers' time
# A job has to communicate, so little of this bound can be counted on.
_ATTAINABLE = 1 / 15

_BENCHMARK = "To see whether the fabric is at fault, run `rankwise bench --replay` on these traces."
_OVERLAP_GRADIENTS = (
    "Overlap it with compute (smaller DDP buckets, FSDP prefetching, async tensor parallelism), or send less: "
    f"reduce gradients in bf16, or accumulate them over more micro-batches. {_BENCHMARK}"
)
_SPLIT_LESS = (
    "Split the model over fewer ranks if it fits, overlap one batch's collectives with another's compute, or use "
    f"kernels that fuse the collective with its neighbour. {_BENCHMARK}"
)
_POST_SENDS_EARLY = (
    "Post the sends and recvs early with batch_isend_irecv and compute meanwhile, or send less: bf16 activations, "
    "split across the tensor-parallel ranks."
)
_LATENCY = "These are so small that their time is latency. Run fewer, or start them early with async_op=True."
_MERGE_GRADIENTS = (
    "Merge them: flatten the tensors into one buffer, raise DDP's bucket_cap_mb, wrap larger FSDP units, and "
    "reduce metrics together, once every few steps."
)
_BATCH_MORE = (
    "Make each one carry more, with larger batches or with tensors flattened into one buffer. Or use an all-reduce "
    "that is made for small sizes, such as a one-shot kernel."
)
_MAY_BE_WAITING = Caveat(
    Confidence.MEDIUM, "Without every member's trace, time in a collective may be waiting for a late rank."
)


class _Exposure(NamedTuple):
    """The transfers in the ledger's steps, less what faults explain."""

    inside: Mask  # by collective: it is in those steps
    transfers: Floats  # by node
    baseline: Change  # what their gain is measured from
    may_be_waiting: bool  # members have no trace, so some of the time may be waiting for them

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        return (_MAY_BE_WAITING,) if self.may_be_waiting else ()


def find_exposed_communication(ledger: Ledger) -> Iterator[Suspect]:
    inside = ledger.holds(ledger.job.collectives.step)
    if not inside.any():
        return
    exposure = _exposure(ledger, inside)
    if small := _small_collectives(ledger, exposure):
        yield small
        replay = ledger.study.replay
        small_ns = replay.gain_ns(ledger.steps, small.change, exposure.baseline)
        all_ns = replay.gain_ns(ledger.steps, Change(exposure.transfers), exposure.baseline)
        if small_ns >= max(_MOSTLY_SMALL * all_ns, ledger.least_ns):
            return
    yield _all_transfers(ledger, exposure)


def _exposure(ledger: Ledger, inside: Mask) -> _Exposure:
    study, collectives = ledger.study, ledger.job.collectives
    transfers = ledger.job.transfers(inside)
    # A slow link, or a late rank with no trace, may have explained some of the transfers' time.
    explained = np.clip(ledger.blamed_so_far.saved, 0, transfers)
    transfers -= explained
    incomplete_ns = collectives.transfer[inside & ~collectives.complete].sum()
    return _Exposure(
        inside=inside,
        transfers=transfers,
        baseline=study.start_together + Change(np.minimum(study.baseline.saved, explained)),
        may_be_waiting=incomplete_ns > _SOME_MEMBERS_MISSING * collectives.transfer[inside].sum(),
    )


def _small_collectives(ledger: Ledger, exposure: _Exposure) -> Suspect | None:
    job, collectives, parts = ledger.job, ledger.job.collectives, ledger.job.parts
    small = exposure.inside & (collectives.size_bytes <= _SMALL_BYTES) & ~job.of_kind(Kind.SEND, Kind.BARRIER)
    per_step = int(small[parts.collective].sum()) // int(ledger.present.sum())
    if per_step < _MANY_SMALL:
        return None
    return Suspect(
        kind=FindingKind.SMALL_COLLECTIVES,
        ranks=ledger.ranks(np.unique(parts.row[small[parts.collective]])),
        cause=None,
        claim=(
            f"Each rank runs {count(per_step, 'small collective')} {ledger.per_step}, typically "
            f"{size(median(collectives.size_bytes[small]))} in "
            f"{duration(median(collectives.transfer[small]) / 1000)}, which is latency and not bandwidth."
        ),
        advice=_MERGE_GRADIENTS if ledger.trains else _BATCH_MORE,
        evidence=longest_transfers(job, small, "of transfer"),
        change=Change(np.minimum(job.transfers(small), exposure.transfers)),
        blames=False,
        caveats=exposure.caveats,
        baseline=exposure.baseline,
        attainable=_ATTAINABLE,
    )


def _all_transfers(ledger: Ledger, exposure: _Exposure) -> Suspect:
    job, collectives, inside = ledger.job, ledger.job.collectives, exposure.inside
    costliest_kind = sum_by(collectives.kind[inside], collectives.transfer[inside], 0).argmax()
    kind = KINDS[int(costliest_kind)]
    chief = inside & (collectives.kind == costliest_kind)
    name = "sends and recvs" if kind is Kind.SEND else kind
    if kind is Kind.UNKNOWN:
        led_by = ""
    elif chief.sum() == inside.sum():
        led_by = f", all in {name}"
    else:
        led_by = f", led by {name}"
    per_step_us = exposure.transfers.sum() / int(ledger.present.sum()) / 1000
    note = "of transfer, or of waiting" if exposure.may_be_waiting else "of transfer"
    return Suspect(
        kind=FindingKind.EXPOSED_COMMUNICATION,
        ranks=ledger.ranks(np.unique(job.parts.row)),
        cause=None,
        claim=(
            f"Communication is exposed for {percent(_exposed_share(ledger))} of the time, waits included. "
            f"Transfers take {duration(per_step_us)} {ledger.per_step}{led_by}."
        ),
        advice=_advice(ledger, kind, chief),
        evidence=longest_transfers(job, chief, note),
        change=Change(exposure.transfers),
        blames=False,
        caveats=exposure.caveats,
        baseline=exposure.baseline,
        attainable=_ATTAINABLE,
    )


def _exposed_share(ledger: Ledger) -> float:
    study = ledger.study
    splits = [recording.summary.split.by_step[ledger.holds(study.positions(recording))] for recording in study.compared]
    span_ns, _, exposed_ns, *_ = np.concatenate(splits).sum(0)
    return float(exposed_ns / max(span_ns, 1))


def _advice(ledger: Ledger, kind: Kind, chief: Mask) -> str:
    if (ledger.job.collectives.size_bytes[chief] <= _TINY_BYTES).all():
        return _LATENCY
    if kind is Kind.SEND:
        return _POST_SENDS_EARLY
    return _OVERLAP_GRADIENTS if ledger.trains else _SPLIT_LESS
