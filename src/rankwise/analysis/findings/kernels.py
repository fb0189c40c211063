"""Kernels that could be faster on every rank: slow GEMM shapes, layout changes, tiny kernels and stray fp32."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.evidence import piece_evidence
from rankwise.analysis.findings.ledger import Ledger, Relief
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.rank.tuning import LEAST_RUN, TINY_NS, Product
from rankwise.analysis.results import Cause, Confidence, Evidence, FindingKind
from rankwise.core.arrays import Floats, Mask, sum_by
from rankwise.core.text import count, dimensions, duration, percent
from rankwise.traces.families import Family, family_of

_WELL_BELOW = 0.85
_MOST_SHAPES = 3
_MOST_COMPARED = 200


class _Rates(NamedTuple):
    """By product, over all ranks."""

    time: Floats
    flops: Floats  # of one call
    intensity: Floats
    tflops: Floats


def find_kernel_costs(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if not job.has_device:
        return
    compute_ns = max(float(job.pieces.time[job.costing(Cost.COMPUTE) & _in_steps(job, job.pieces)].sum()), 1)
    products, pieces = job.tuning.products, job.tuning.product_pieces
    time, calls = (
        sum_by(pieces.label, column * _in_steps(job, pieces), len(products)) for column in (pieces.time, pieces.calls)
    )
    flops, moved = np.array([each.arithmetic[2:] for each in products], float).reshape(-1, 2).T
    rates = _Rates(time, flops, flops / np.maximum(moved, 1), flops * calls / np.maximum(time, 1) / 1000)
    yield from _slow_gemms(job, rates, compute_ns)
    yield from _stray_fp32(job, rates, compute_ns)
    yield from _layout_changes(ledger, compute_ns)
    yield from _tiny_kernels(job)


def _in_steps(job: Job, pieces: Pieces) -> Mask:
    return job.nodes.step[pieces.node] >= 0


def _describe(product: Product) -> str:
    shapes = product.shapes[-2:] if "add" in product.operator else product.shapes[:2]
    return f"{product.operator} of {' by '.join(map(dimensions, shapes))}"


def _sped_up(job: Job, share: Floats) -> Change:
    pieces = job.tuning.product_pieces
    return Change(sum_by(pieces.node, pieces.time * share[pieces.label], len(job.work)))


def _example(job: Job, product: int, note: str) -> tuple[Evidence, ...]:
    pieces = job.tuning.product_pieces
    own = np.flatnonzero((pieces.label == product) & _in_steps(job, pieces))
    name = f"the kernel of {_describe(job.tuning.products[product])}"
    return (piece_evidence(job, int(own[len(own) // 2]), note, pieces, name),)


def _slow_gemms(job: Job, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    """A product's like has its dtype and is not much larger or denser in arithmetic, so size cannot explain the gap.

    The fastest of those close to it in size sets the level.
    """
    products = job.tuning.products
    largest = np.argsort(-rates.time, kind="stable")[:_MOST_COMPARED].tolist()
    gemms = [each for each in largest if products[each].arithmetic.family is Family.GEMM and rates.tflops[each]]
    found = []
    for own in gemms:
        like = [
            other
            for other in gemms
            if products[other].arithmetic.dtype == products[own].arithmetic.dtype
            and rates.flops[other] <= 2.5 * rates.flops[own]
            and rates.intensity[other]
            <= max(1.25 * rates.intensity[own], 2 * rates.intensity[own] * (rates.intensity[own] > 400))
            and rates.time[other] >= 0.005 * compute_ns
        ]
        near = [other for other in like if other != own and rates.flops[other] >= rates.flops[own] / 4.5]
        best = max(near or like, key=lambda other: float(rates.tflops[other]), default=own)
        if (ratio := rates.tflops[own] / rates.tflops[best]) < _WELL_BELOW:
            found.append((rates.time[own] * (1 - ratio), own, best))
    for saved_ns, own, best in sorted(found, reverse=True)[:_MOST_SHAPES]:
        share = np.zeros(len(products))
        share[own] = saved_ns / rates.time[own]
        rate, usual = (f"{rates.tflops[each]:,.{0 if rates.tflops[each] > 10 else 2}f}" for each in (own, best))
        yield Suspect(
            kind=FindingKind.SLOW_GEMM,
            rows=list(range(len(job.ranks))),
            cause=Cause.COMPUTE,
            change=_sped_up(job, share),
            claim=(
                f"One GEMM shape is slow: {_describe(products[own])} runs at {rate} TFLOP/s, where "
                f"{_describe(products[best])} reaches {usual}. Bringing it level saves "
                f"{percent(saved_ns / compute_ns)} of compute."
            ),
            advice=advice.BY_KIND[FindingKind.SLOW_GEMM],
            evidence=_example(job, own, f"{rate} TFLOP/s") + _example(job, best, f"{usual} TFLOP/s"),
            caveats=(Caveat(Confidence.MEDIUM, "A kernel that fast may not exist for this shape."),),
        )


def _stray_fp32(job: Job, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    dtypes = np.array([str(each.arithmetic.dtype) for each in job.tuning.products], str)
    low, wide = np.isin(dtypes, ("bf16", "fp16", "fp8")), (dtypes == "fp32") & (rates.time > 0)
    done = rates.tflops * rates.time
    if not wide.any() or done[low].sum() <= done[wide].sum():
        return
    usual = done[low].sum() / rates.time[low].sum()
    # At half the width a product moves half the bytes. Only one that is dense in arithmetic gains more than that.
    share = np.where(wide, np.where(rates.intensity > 50, np.clip(1 - rates.tflops / usual, 0.5, 0.95), 0.5), 0)
    worst = int((rates.time * wide).argmax())
    yield Suspect(
        kind=FindingKind.STRAY_FP32,
        rows=list(range(len(job.ranks))),
        cause=Cause.COMPUTE,
        change=_sped_up(job, share),
        claim=(
            f"Products in fp32 take {percent(rates.time[wide].sum() / compute_ns)} of compute while the rest run in "
            f"{dtypes[(done * low).argmax()]}, led by {_describe(job.tuning.products[worst])}."
        ),
        advice=advice.BY_KIND[FindingKind.STRAY_FP32],
        evidence=_example(job, worst, f"{rates.tflops[worst]:,.1f} TFLOP/s, against {usual:,.0f} for the rest"),
        caveats=(Caveat(Confidence.MEDIUM, "The model may need that precision."),),
    )


def _layout_changes(ledger: Ledger, compute_ns: float) -> Iterator[Suspect]:
    job = ledger.job
    families = [family_of(name) if cost is Cost.COMPUTE else None for cost, name, *_ in job.labels]
    wanted = np.array([family is Family.LAYOUT for family in families], bool)
    pieces = np.flatnonzero(wanted[job.pieces.label] & _in_steps(job, job.pieces))
    if not len(pieces):
        return
    spent_ns, cells = float(job.pieces.time[pieces].sum()), int(job.steps.present.sum())
    yield Suspect(
        kind=FindingKind.LAYOUT_CHANGES,
        rows=list(range(len(job.ranks))),
        cause=Cause.COMPUTE,
        change=ledger.change(Relief(pieces, ledger.left[pieces])),
        claim=(
            f"Layout changes take {percent(spent_ns / compute_ns)} of compute: "
            f"{count(int(job.pieces.calls[pieces].sum()) // cells, 'kernel')} {job.per_step} that only transpose data."
        ),
        advice=advice.CHANNELS_LAST if Family.CONVOLUTION in families else advice.BY_KIND[FindingKind.LAYOUT_CHANGES],
        evidence=(piece_evidence(job, int(pieces[job.pieces.longest[pieces].argmax()]), "it does no arithmetic"),),
    )


def _tiny_kernels(job: Job) -> Iterator[Suspect]:
    runs, cells = job.tuning.tiny_runs, int(job.steps.present.sum())
    if not len(runs.node):
        return
    longest = int(runs.calls.argmax())
    yield Suspect(
        kind=FindingKind.TINY_KERNELS,
        rows=np.unique(job.node_row[runs.node]).tolist(),
        cause=Cause.COMPUTE,
        change=Change(sum_by(*job.tuning.tiny_saved, len(job.work))),
        claim=(
            f"{count(max(int(runs.calls.sum()) // cells, 1), 'kernel')} {job.per_step} last under "
            f"{duration(TINY_NS / 1000)} each and come in runs of {LEAST_RUN} or more, which could be fused."
        ),
        advice=advice.BY_KIND[FindingKind.TINY_KERNELS],
        evidence=(
            piece_evidence(
                job,
                longest,
                f"it begins with {job.labels[runs.label[longest]][1][:60]}",
                runs,
                f"a run of {runs.calls[longest]:,} tiny kernels",
            ),
        ),
    )
