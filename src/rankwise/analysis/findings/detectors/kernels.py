"""Kernels that could be faster on every rank: slow GEMM shapes, layout changes, tiny kernels and stray fp32."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import piece_evidence
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.graph import Pieces
from rankwise.analysis.rank.kernel_shapes import LEAST_RUN, TINY_NS, Product
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import Cause, Confidence, Evidence, FindingKind
from rankwise.core.arrays import Floats, Mask, sum_by
from rankwise.core.text import count, dimensions, duration, percent
from rankwise.traces.families import Family, family_of

_WELL_BELOW = 0.85
_MOST_SHAPES = 3
_MOST_COMPARED = 200
_ATTAINABLE = 0.25  # each of these bounds assumes a kernel that may not exist

_TUNE = (
    'Let PyTorch search for a better kernel: torch.compile(mode="max-autotune"), or TunableOp '
    "(PYTORCH_TUNABLEOP_ENABLED=1). Failing that, pad its sizes to multiples of 128, or split it in two."
)
_FOLD_LAYOUTS = (
    "Let torch.compile fold them into their neighbours, or keep the tensors in the layout that their consumers "
    "want and drop the .contiguous() calls."
)
_CHANNELS_LAST = (
    "Use channels_last: call .to(memory_format=torch.channels_last) on the model and on its input, so that "
    "convolutions get the layout they want. On ROCm, also set PYTORCH_MIOPEN_SUGGEST_NHWC=1."
)
_AUTOCAST = (
    "Bring that code under torch.autocast, and look for .float() calls before it. Where it needs fp32's range, "
    'allow TF32 with torch.set_float32_matmul_precision("high").'
)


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
    compute_ns = max(float(job.pieces.time[job.costing(Cost.COMPUTE) & _in_steps(ledger, job.pieces)].sum()), 1)
    products, pieces = job.tuning.products, job.tuning.product_pieces
    # A slow device would make the shapes that only it runs look slow.
    slow = [rank for each in ledger.suspects if each.kind is FindingKind.STRAGGLER for rank in each.ranks]
    counted = _in_steps(ledger, pieces) & ~np.isin(job.ranks, slow)[job.node_row[pieces.node]]
    time, calls = (sum_by(pieces.label, column * counted, len(products)) for column in (pieces.time, pieces.calls))
    flops, moved = np.array([each.arithmetic[2:] for each in products], float).reshape(-1, 2).T
    rates = _Rates(time, flops, flops / np.maximum(moved, 1), flops * calls / np.maximum(time, 1) / 1000)
    yield from _slow_gemms(ledger, rates, compute_ns)
    yield from _stray_fp32(ledger, rates, compute_ns)
    yield from _layout_changes(ledger, compute_ns)
    yield from _tiny_kernels(ledger)


def _in_steps(ledger: Ledger, pieces: Pieces) -> Mask:
    return ledger.holds(ledger.job.nodes.step[pieces.node])


def _describe(product: Product) -> str:
    shapes = product.shapes[-2:] if "add" in product.operator else product.shapes[:2]
    return f"{product.operator} of {' by '.join(map(dimensions, shapes))}"


def _sped_up(ledger: Ledger, share: Floats) -> Change:
    job, pieces = ledger.job, ledger.job.tuning.product_pieces
    return Change(sum_by(pieces.node, pieces.time * share[pieces.label] * _in_steps(ledger, pieces), len(job.work)))


def _example(ledger: Ledger, product: int, note: str) -> tuple[Evidence, ...]:
    job, pieces = ledger.job, ledger.job.tuning.product_pieces
    own = np.flatnonzero((pieces.label == product) & _in_steps(ledger, pieces))
    name = f"the kernel of {_describe(job.tuning.products[product])}"
    return (piece_evidence(job, int(own[len(own) // 2]), note, pieces, name),)


def _slow_gemms(ledger: Ledger, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    """A product's like has its dtype and is not much larger or denser in arithmetic, so size cannot explain the gap.

    The fastest of those close to it in size sets the level.
    """
    job, products = ledger.job, ledger.job.tuning.products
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
            ranks=job.ranks,
            cause=Cause.COMPUTE,
            blames=False,
            attainable=_ATTAINABLE,
            change=_sped_up(ledger, share),
            claim=(
                f"One GEMM shape is slow: {_describe(products[own])} runs at {rate} TFLOP/s, where "
                f"{_describe(products[best])} reaches {usual}. Bringing it level saves "
                f"{percent(saved_ns / compute_ns)} of compute."
            ),
            advice=_TUNE,
            evidence=_example(ledger, own, f"{rate} TFLOP/s") + _example(ledger, best, f"{usual} TFLOP/s"),
            caveats=(Caveat(Confidence.MEDIUM, "A kernel that fast may not exist for this shape."),),
        )


def _stray_fp32(ledger: Ledger, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    job = ledger.job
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
        ranks=job.ranks,
        cause=Cause.COMPUTE,
        blames=False,
        attainable=_ATTAINABLE,
        change=_sped_up(ledger, share),
        claim=(
            f"Products in fp32 take {percent(rates.time[wide].sum() / compute_ns)} of compute while the rest run in "
            f"{dtypes[(done * low).argmax()]}, led by {_describe(job.tuning.products[worst])}."
        ),
        advice=_AUTOCAST,
        evidence=_example(ledger, worst, f"{rates.tflops[worst]:,.1f} TFLOP/s, against {usual:,.0f} for the rest"),
        caveats=(Caveat(Confidence.MEDIUM, "The model may need that precision."),),
    )


def _layout_changes(ledger: Ledger, compute_ns: float) -> Iterator[Suspect]:
    job = ledger.job
    families = [family_of(name) if cost is Cost.COMPUTE else None for cost, name, *_ in job.labels]
    wanted = np.array([family is Family.LAYOUT for family in families], bool)
    pieces = np.flatnonzero(wanted[job.pieces.label] & _in_steps(ledger, job.pieces))
    if not len(pieces):
        return
    spent_ns, cells = float(job.pieces.time[pieces].sum()), int(ledger.present.sum())
    yield Suspect(
        kind=FindingKind.LAYOUT_CHANGES,
        ranks=job.ranks,
        cause=Cause.COMPUTE,
        blames=False,
        attainable=_ATTAINABLE,
        change=ledger.change(Savings(pieces, ledger.left[pieces])),
        claim=(
            f"Layout changes take {percent(spent_ns / compute_ns)} of compute: "
            f"{count(int(job.pieces.calls[pieces].sum()) // cells, 'kernel')} {ledger.per_step} that only "
            "transpose data."
        ),
        advice=_CHANNELS_LAST if Family.CONVOLUTION in families else _FOLD_LAYOUTS,
        evidence=(piece_evidence(job, int(pieces[job.pieces.longest[pieces].argmax()]), "it does no arithmetic"),),
    )


def _tiny_kernels(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    runs = Pieces(*(column[_in_steps(ledger, job.tuning.tiny_runs)] for column in job.tuning.tiny_runs))
    cells = int(ledger.present.sum())
    if not len(runs.node):
        return
    longest = int(runs.calls.argmax())
    yield Suspect(
        kind=FindingKind.TINY_KERNELS,
        ranks=ledger.ranks(np.unique(job.node_row[runs.node])),
        cause=Cause.COMPUTE,
        blames=False,
        attainable=_ATTAINABLE,
        change=Change(sum_by(*job.tuning.tiny_saved, len(job.work)) * ledger.holds(job.nodes.step)),
        claim=(
            f"{count(max(int(runs.calls.sum()) // cells, 1), 'kernel')} {ledger.per_step} last under "
            f"{duration(TINY_NS / 1000)} each and come in runs of {LEAST_RUN} or more, which could be fused."
        ),
        advice=_fusing_advice(ledger),
        evidence=(
            piece_evidence(
                job,
                longest,
                f"it begins with {job.labels[runs.label[longest]].name[:60]}",
                runs,
                f"a run of {runs.calls[longest]:,} tiny kernels",
            ),
        ),
    )


def _fusing_advice(ledger: Ledger) -> str:
    graphs = "" if ledger.uses_graphs else ', or replay them as CUDA graphs (mode="reduce-overhead")'
    return f"Fuse them with torch.compile{graphs}." + (" In an optimiser, pass fused=True." if ledger.trains else "")
