"""Work that one of rankwise's remedies can replace, and what would be left of it.

What is left is known from benchmarks on CPUs alone. On a device, the gain is therefore the bound: all of it gone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.analysis.findings import fixes
from rankwise.analysis.findings.evidence import largest_first, longest_transfers, piece_evidence, prefer_later_steps
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Fix, Suspect
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.results import Cause, Confidence, Evidence, FindingKind
from rankwise.core.arrays import Floats, Ints, Mask, median, sum_by
from rankwise.core.text import count, duration, listing, short_name, size
from rankwise.traces.idioms import Idiom, only_allocates
from rankwise.traces.vocabulary import is_autograd_node

# From forward and backward passes of 128 kB to 128 MB in float32 and bfloat16, under the profiler.
_KERNEL_CALL_NS = 280_000
_NORM_LEFT = 0.12
_LOSS_LEFT = 0.6
_LEAST_LOSS_LEFT = 0.1
# From benchmarks/all_reduce.py and benchmarks/parallel.py, with the profiler's cost for a call.
_ALL_REDUCE_CALL_NS = 50_000
_ALL_REDUCE_BYTES_PER_NS = 5
_MOMENT_CALL_NS = 1_000_000
_MOMENT_LEFT = 0.2

_LOSS_PASSES = 3  # that PyTorch's cross-entropy makes over the logits
_ATTAINABLE_OF_A_BOUND = 0.25  # the share of it that a remedy is expected to win

_FUSE_RMS_NORM = (
    "Patch the model before it is wrapped. Where that reports no change and the norm is over the last dimension, "
    "replace its arithmetic with rankwise.kernels.rms_norm(x, weight, eps)."
)
_FUSE_LAYER_NORM = (
    "If it is over the last dimension, replace its arithmetic with this call, which divides by sqrt(var + eps) "
    "with the biased variance. Otherwise use PyTorch's BatchNorm or GroupNorm."
)
_FUSE_LOSS = (
    "Patch the model before it is wrapped. If that reports no change to the loss, call "
    "rankwise.kernels.cross_entropy(logits, target) in place of PyTorch's, with the classes last."
)
_FUSE_BIAS = (
    "If it is a sum, do both in one call, which on one host needs no socket. Pass None for the bias unless the add "
    "is to the result and the same on every rank. It has no gradient, so in training call it inside your "
    "autograd.Function."
)
_EXPLAIN_REDISTRIBUTIONS = (
    "Run one step under rankwise.parallel.explain_redistributions(), which gives each one's line and says whether "
    "the sharding rules remove it. If they do, turn them on before the model is built."
)
_USE_THE_RULES = "Turn the sharding rules on before the model is built. Under them, call .item() on every rank."
_UNTIMED_ON_A_GPU = "This remedy has not been timed on a GPU, so measure its gain with `rankwise diff`."

_BY_ITS_OPERATORS = Caveat(
    Confidence.MEDIUM, "It is recognised by its operators alone, which do not show the dimension."
)
_MODELLED = Caveat(Confidence.MEDIUM, "What the fix itself costs is estimated from benchmarks on another CPU.")


@dataclass(frozen=True)
class _FoundIdiom:
    """Every occurrence of some idioms within the steps."""

    ledger: Ledger
    wanted: Mask  # by item of `job.idioms.labels`

    @property
    def job(self) -> Job:
        return self.ledger.job

    def within(self, pieces: Pieces) -> Ints:
        return np.flatnonzero(self.wanted[pieces.label] & self.ledger.holds(self.job.nodes.step[pieces.node]))

    @cached_property
    def work(self) -> Pieces:
        """The kernels, or on a CPU the operators."""
        pieces = self.job.idioms.device if self.job.has_device else self.job.idioms.host
        return Pieces(*(column[self.within(pieces)] for column in pieces))

    @cached_property
    def calls(self) -> Ints:
        """By item of `job.idioms.labels`."""
        host = self.job.idioms.host
        chosen = self.within(host)
        return sum_by(host.label[chosen], host.calls[chosen], len(self.wanted)).astype(np.int64)

    @cached_property
    def parts(self) -> Mask:
        """By member's part in a collective: whether one of the idioms ran it."""
        transfers = self.job.idioms.transfers
        return np.isin(self.job.parts.node, transfers.node[self.within(transfers)])

    @cached_property
    def collectives(self) -> Mask:
        return np.isin(np.arange(len(self.job.collectives.kind)), self.job.parts.collective[self.parts])

    @cached_property
    def rows(self) -> list[int]:
        host = self.job.idioms.host
        return np.unique(self.job.node_row[host.node[self.within(host)]]).tolist()

    @cached_property
    def by_node(self) -> Floats:
        """All the time that they take, on the host, on the device and in transfer."""
        job = self.job
        time = job.transfers(self.collectives)
        for pieces in (job.idioms.host, job.idioms.device):
            chosen = self.within(pieces)
            time += sum_by(pieces.node[chosen], pieces.time[chosen], len(job.work))
        if not job.has_device:  # the hand-over to gloo's thread
            arrivals = job.parts.node[self.parts] - 1
            time[arrivals] = job.work[arrivals]
        return time

    def per_step(self, total: float) -> float:
        return total / max(int(self.ledger.present[self.rows].sum()), 1)

    def replaced(self, left_ns: float) -> Change:
        """Leaves this much of their time in all, or none of it on a device."""
        total = max(float(self.by_node.sum()), 1)
        share = 1 if self.job.has_device else max(1 - left_ns / total, 0)
        # Gloo's thread takes a call over a little after its launch, and that delay is on an edge.
        instant = not self.job.has_device and 2 * self.parts.sum() > len(self.parts)
        return Change(self.by_node * share, instant_launches=bool(instant))

    def evidence(self, note: str) -> tuple[Evidence, ...]:
        if not len(self.work.node):
            return ()
        opens = self.job.steps.opens[self.job.nodes.step[self.work.node]]
        piece = int((self.work.longest * prefer_later_steps(opens)).argmax())
        event = short_name(self.job.idioms.labels[self.work.label[piece]].event)
        return (piece_evidence(self.job, piece, note, pieces=self.work, event=event),)


def find_replaceable(ledger: Ledger) -> Iterator[Suspect]:
    job, study = ledger.job, ledger.study
    if any(summary.lost_device for summary in study.summaries):  # its operators' times are only their launches
        return

    def occurrences(idiom: Idiom) -> _FoundIdiom:
        return _FoundIdiom(ledger, np.array([part.idiom == idiom for part in job.idioms.labels], bool))

    rms_norms = occurrences(Idiom.RMS_NORM)
    if len(rms_norms.work.node):
        yield _norms(rms_norms, name="RMS norm", fix=fixes.PATCH, advice=_FUSE_RMS_NORM)
    layer_norms = occurrences(Idiom.LAYER_NORM)
    if len(layer_norms.work.node):
        yield _norms(layer_norms, name="layer or batch norm", fix=fixes.LAYER_NORM, advice=_FUSE_LAYER_NORM)
    losses = occurrences(Idiom.CROSS_ENTROPY)
    if len(losses.work.node):
        yield _losses(losses)
    bias_adds = occurrences(Idiom.BIAS_ADD)
    if bias_adds.collectives.any() and _has_fused_path(bias_adds):
        yield _bias_adds(bias_adds)
    moments = occurrences(Idiom.GATHERED_MOMENT)
    if moments.collectives.any():
        yield _gathered_moments(moments)
    reductions = occurrences(Idiom.EARLY_REDUCTION)
    if reductions.collectives.any():
        yield _early_reductions(reductions)


def _suspect(
    found: _FoundIdiom,
    *,
    kind: FindingKind,
    claim: str,
    advice: str,
    fix: Fix,
    left_ns: float,
    caveats: tuple[Caveat, ...] = (),
) -> Suspect:
    """`left_ns` is how long all the occurrences together would take on a CPU once they are replaced."""
    job, communicates = found.job, found.collectives.any()
    if job.has_device:
        advice = f"{advice} {_UNTIMED_ON_A_GPU}"
        fix = fix._replace(upper_bound=True, extra=fixes.ON_A_GPU.get(fix.extra, fix.extra))
    if communicates:
        evidence = longest_transfers(job, found.collectives, "of transfer")
    else:
        evidence = found.evidence("one of several passes over the same tensor")
    return Suspect(
        kind=kind,
        ranks=found.ledger.ranks(found.rows),
        blames=False,
        attainable=_ATTAINABLE_OF_A_BOUND if fix.upper_bound else 1,
        cause=None if communicates else Cause.COMPUTE,
        change=found.replaced(left_ns),
        claim=claim,
        advice=advice,
        evidence=evidence,
        caveats=caveats if fix.upper_bound else (*caveats, _MODELLED),
        fix=fix,
    )


def _spent(found: _FoundIdiom) -> str:
    return f"{duration(found.per_step(float(found.work.time.sum())) / 1000)} {found.ledger.per_step}"


def _norms(found: _FoundIdiom, name: str, fix: Fix, advice: str) -> Suspect:
    forward = np.array([not is_autograd_node(part.event) for part in found.job.idioms.labels], bool)
    number = max(round(found.per_step(int(found.calls[forward].sum()))), 1)
    verb = "runs" if number == 1 else "run"
    claim = f"{count(number, name)} {verb} unfused, in {_spent(found)}."
    left_ns = _NORM_LEFT * found.work.time.sum() + _KERNEL_CALL_NS * found.calls.sum()
    return _suspect(
        found,
        kind=FindingKind.UNFUSED_NORM,
        claim=claim,
        advice=advice,
        fix=fix,
        left_ns=left_ns,
        caveats=(_BY_ITS_OPERATORS,),
    )


def _losses(found: _FoundIdiom) -> Suspect:
    """Each of PyTorch's three passes pays for a fresh tensor, and one does nothing else. That cost is mostly page
    faults, which the fused kernel avoids, and it varies tenfold with the allocator."""
    total = float(found.work.time.sum())
    allocates = np.array([only_allocates(part.event) for part in found.job.idioms.labels], bool)
    arithmetic = total - _LOSS_PASSES * float(found.work.time[allocates[found.work.label]].sum())
    left_ns = max(_LOSS_LEFT * arithmetic, _LEAST_LOSS_LEFT * total) + _KERNEL_CALL_NS * found.calls.sum()
    claim = f"Cross-entropy runs unfused, in {_spent(found)}."
    return _suspect(
        found, kind=FindingKind.UNFUSED_CROSS_ENTROPY, claim=claim, advice=_FUSE_LOSS, fix=fixes.PATCH, left_ns=left_ns
    )


def _has_fused_path(found: _FoundIdiom) -> bool:
    """No group may be known to span hosts."""
    job = found.job
    host = dict(zip(job.ranks, job.hosts, strict=True))
    used = (job.groups[index] for index in np.unique(job.collectives.group[found.collectives]).tolist())
    return all(len({host.get(rank) for rank in group.members or ()} - {None}) < 2 for group in used)


def _bias_adds(found: _FoundIdiom) -> Suspect:
    job = found.job
    known_sums = all(spec.stamped for window in found.ledger.study.windows for spec in window.specs)
    sizes = job.collectives.size_bytes[job.parts.collective[found.parts]]
    claim = (
        f"Each rank runs {count(max(round(found.per_step(len(sizes))), 1), 'small all-reduce')} "
        f"{found.ledger.per_step} with an add straight after, typically of {size(median(sizes))}."
    )
    left_ns = _ALL_REDUCE_CALL_NS * len(sizes) + float(np.nansum(sizes)) / _ALL_REDUCE_BYTES_PER_NS
    doubts = [Caveat(Confidence.MEDIUM, "The add is taken to be to the all-reduce's result.")]
    if not known_sums:
        doubts.append(Caveat(Confidence.LOW, "It is taken to be a sum. Only traces from `rankwise record` say so."))
    if None in job.hosts:
        doubts.append(Caveat(Confidence.LOW, "The traces name no hosts, and the fix gains only within one."))
    return _suspect(
        found,
        kind=FindingKind.UNFUSED_ALL_REDUCE,
        claim=claim,
        advice=_FUSE_BIAS,
        fix=fixes.ALL_REDUCE,
        left_ns=left_ns,
        caveats=tuple(doubts),
    )


def _gathered_moments(found: _FoundIdiom) -> Suspect:
    where = _how_often_and_where(found)
    return _suspect(
        found,
        kind=FindingKind.REDISTRIBUTION,
        claim=f"DTensor gathers a whole tensor {where}, where three numbers for each result would do.",
        advice=_USE_THE_RULES,
        fix=fixes.SHARDING_RULES,
        left_ns=_MOMENT_LEFT * found.by_node.sum() + _MOMENT_CALL_NS * found.calls.sum(),
    )


def _early_reductions(found: _FoundIdiom) -> Suspect:
    return _suspect(
        found,
        kind=FindingKind.REDISTRIBUTION,
        claim=f"DTensor reduces a partial value {_how_often_and_where(found)}, which a sum could pass unreduced.",
        advice=_EXPLAIN_REDISTRIBUTIONS,
        fix=fixes.SHARDING_RULES._replace(upper_bound=True),
        left_ns=0,
        caveats=(Caveat(Confidence.LOW, "A later operator may need the reduction all the same."),),
    )


def _how_often_and_where(found: _FoundIdiom) -> str:
    operators = [found.job.idioms.labels[index].event for index in largest_first(found.calls) if found.calls[index]]
    times = count(max(round(found.per_step(int(found.parts.sum()))), 1), "time")
    return f"{times} {found.ledger.per_step}, in {listing(operators, 3)}"
