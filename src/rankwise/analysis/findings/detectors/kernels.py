"""Kernels that could be faster on every rank: slow GEMM shapes, layout changes, tiny kernels and stray fp32.

A product is a matrix product or convolution with given shapes and dtype. Its speed is judged only against the job's
other products, so no figures for the hardware are needed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.evidence import largest_first, piece_evidence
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

_WELL_BELOW = 0.85  # a GEMM is slow below this share of the rate of a like one
_MOST_SHAPES = 3  # that are reported
_MOST_COMPARED = 200  # since each is set against every other
# A like GEMM has at most so many times the FLOPs and the intensity, and takes at least this share of all compute.
_MOST_FLOPS_RATIO = 2.5
_MOST_INTENSITY_RATIO = 1.25
_LEAST_COMPUTE_SHARE = 0.005
# Past this many FLOPs a byte, memory hardly limits a GEMM, so its like may be denser still.
_COMPUTE_BOUND_INTENSITY = 400
_MOST_INTENSITY_RATIO_IF_COMPUTE_BOUND = 2
_NEAR_IN_SIZE = 4.5  # a like GEMM is near if it is at most this many times smaller
# At half the width a product moves half the bytes. Only one with more FLOPs a byte than this gains more than that.
_DENSE_INTENSITY = 50
_LEAST_FP32_SAVING = 0.5
_MOST_FP32_SAVING = 0.95
_KERNEL_NAME_LENGTH = 60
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
    intensity: Floats  # FLOPs for each byte that it moves
    tflops: Floats


def find_kernel_costs(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if not job.has_device:
        return
    compute_ns = max(float(job.pieces.time.sum(where=job.pieces_with_cost(Cost.COMPUTE) & ledger.piece_is_held)), 1)
    rates = _rates(ledger)
    yield from _slow_gemms(ledger, rates, compute_ns)
    yield from _stray_fp32(ledger, rates, compute_ns)
    yield from _layout_changes(ledger, compute_ns)
    yield from _tiny_kernels(ledger)


def _rates(ledger: Ledger) -> _Rates:
    job, products, pieces = ledger.job, ledger.job.kernel_shapes.products, ledger.job.kernel_shapes.product_pieces
    # A slow device would make the shapes that only it runs look slow.
    stragglers = [
        rank for suspect in ledger.suspects if suspect.kind is FindingKind.STRAGGLER for rank in suspect.ranks
    ]
    counted = _in_steps(ledger, pieces) & ~np.isin(job.ranks, stragglers)[job.node_row[pieces.node]]
    time_ns = sum_by(pieces.label[counted], pieces.time[counted], len(products))
    calls = sum_by(pieces.label[counted], pieces.calls[counted], len(products))
    flops = np.array([product.arithmetic.flops for product in products], float)
    size_bytes = np.array([product.arithmetic.size_bytes for product in products], float)
    return _Rates(
        time=time_ns,
        flops=flops,
        intensity=flops / np.maximum(size_bytes, 1),
        tflops=flops * calls / np.maximum(time_ns, 1) / 1000,
    )


def _kernel_cost(
    kind: FindingKind,
    *,
    ranks: list[int],
    change: Change,
    claim: str,
    advice: str,
    evidence: tuple[Evidence, ...],
    doubt: str | None = None,
) -> Suspect:
    """A cost in compute that blames no rank."""
    return Suspect(
        kind=kind,
        ranks=ranks,
        cause=Cause.COMPUTE,
        claim=claim,
        advice=advice,
        evidence=evidence,
        change=change,
        blames=False,
        caveats=(Caveat(Confidence.MEDIUM, doubt),) if doubt else (),
        attainable=_ATTAINABLE,
    )


def _in_steps(ledger: Ledger, pieces: Pieces) -> Mask:
    return ledger.holds(ledger.job.nodes.step[pieces.node])


def _describe(product: Product) -> str:
    shapes = product.shapes[-2:] if "add" in product.operator else product.shapes[:2]
    return f"{product.operator} of {' by '.join(map(dimensions, shapes))}"


def _sped_up(ledger: Ledger, share: Floats) -> Change:
    """Takes a share off each product's time in the ledger's steps."""
    job, pieces = ledger.job, ledger.job.kernel_shapes.product_pieces
    saved_ns = np.where(_in_steps(ledger, pieces), pieces.time * share[pieces.label], 0)
    return Change(sum_by(pieces.node, saved_ns, len(job.work)))


def _example(ledger: Ledger, product: int, note: str) -> tuple[Evidence, ...]:
    job, pieces = ledger.job, ledger.job.kernel_shapes.product_pieces
    found = np.flatnonzero((pieces.label == product) & _in_steps(ledger, pieces))
    name = f"the kernel of {_describe(job.kernel_shapes.products[product])}"
    return (piece_evidence(job, int(found[len(found) // 2]), note, pieces=pieces, event=name),)


def _slow_gemms(ledger: Ledger, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    job, products = ledger.job, ledger.job.kernel_shapes.products
    gemms = [
        product
        for product in largest_first(rates.time, _MOST_COMPARED)
        if products[product].arithmetic.family is Family.GEMM and rates.tflops[product]
    ]
    yardsticks = [gemm for gemm in gemms if rates.time[gemm] >= _LEAST_COMPUTE_SHARE * compute_ns]
    found = []
    for gemm in gemms:
        best = _fastest_like(products, rates, gemm, yardsticks)
        ratio = rates.tflops[gemm] / rates.tflops[best]
        if ratio < _WELL_BELOW:
            found.append((rates.time[gemm] * (1 - ratio), gemm, best))
    for saved_ns, gemm, best in sorted(found, reverse=True)[:_MOST_SHAPES]:
        share = np.zeros(len(products))
        share[gemm] = saved_ns / rates.time[gemm]
        rate, usual = _rate_text(rates.tflops[gemm]), _rate_text(rates.tflops[best])
        yield _kernel_cost(
            FindingKind.SLOW_GEMM,
            ranks=job.ranks,
            change=_sped_up(ledger, share),
            claim=(
                f"One GEMM shape is slow: {_describe(products[gemm])} runs at {rate} TFLOP/s, where "
                f"{_describe(products[best])} reaches {usual}. Bringing it level saves "
                f"{percent(saved_ns / compute_ns)} of compute."
            ),
            advice=_TUNE,
            evidence=_example(ledger, gemm, f"{rate} TFLOP/s") + _example(ledger, best, f"{usual} TFLOP/s"),
            doubt="A kernel that fast may not exist for this shape.",
        )


def _fastest_like(products: Sequence[Product], rates: _Rates, gemm: int, candidates: list[int]) -> int:
    """A product's like has its dtype and is not much larger or denser in arithmetic, so size cannot explain a gap.

    The fastest of those close to it in size sets the level. With no like, it is its own.
    """
    is_compute_bound = rates.intensity[gemm] > _COMPUTE_BOUND_INTENSITY
    intensity_ratio = _MOST_INTENSITY_RATIO_IF_COMPUTE_BOUND if is_compute_bound else _MOST_INTENSITY_RATIO
    like = [
        other
        for other in candidates
        if products[other].arithmetic.dtype == products[gemm].arithmetic.dtype
        and rates.flops[other] <= _MOST_FLOPS_RATIO * rates.flops[gemm]
        and rates.intensity[other] <= intensity_ratio * rates.intensity[gemm]
    ]
    near = [other for other in like if other != gemm and rates.flops[other] >= rates.flops[gemm] / _NEAR_IN_SIZE]
    return max(near or like, key=lambda other: float(rates.tflops[other]), default=gemm)


def _rate_text(tflops: float) -> str:
    return f"{tflops:,.0f}" if tflops > 10 else f"{tflops:,.2f}"


def _stray_fp32(ledger: Ledger, rates: _Rates, compute_ns: float) -> Iterator[Suspect]:
    """Products in fp32, in a job that does most of its arithmetic in a narrower dtype."""
    job = ledger.job
    dtypes = np.array([str(product.arithmetic.dtype) for product in job.kernel_shapes.products], str)
    narrow = np.isin(dtypes, ("bf16", "fp16", "fp8"))
    wide = (dtypes == "fp32") & (rates.time > 0)
    arithmetic = rates.tflops * rates.time
    if not wide.any() or arithmetic[narrow].sum() <= arithmetic[wide].sum():
        return
    usual_tflops = arithmetic[narrow].sum() / rates.time[narrow].sum()
    share_if_dense = np.clip(1 - rates.tflops / usual_tflops, _LEAST_FP32_SAVING, _MOST_FP32_SAVING)
    share = np.where(rates.intensity > _DENSE_INTENSITY, share_if_dense, _LEAST_FP32_SAVING)
    worst = int(np.where(wide, rates.time, 0).argmax())
    usual_dtype = dtypes[np.where(narrow, arithmetic, 0).argmax()]
    note = f"{rates.tflops[worst]:,.1f} TFLOP/s, against {usual_tflops:,.0f} for the rest"
    yield _kernel_cost(
        FindingKind.STRAY_FP32,
        ranks=job.ranks,
        change=_sped_up(ledger, np.where(wide, share, 0)),
        claim=(
            f"Products in fp32 take {percent(rates.time[wide].sum() / compute_ns)} of compute while the rest run in "
            f"{usual_dtype}, led by {_describe(job.kernel_shapes.products[worst])}."
        ),
        advice=_AUTOCAST,
        evidence=_example(ledger, worst, note),
        doubt="The model may need that precision.",
    )


def _layout_changes(ledger: Ledger, compute_ns: float) -> Iterator[Suspect]:
    job = ledger.job
    families = [family_of(label.name) if label.cost is Cost.COMPUTE else None for label in job.labels]
    wanted = np.array([family is Family.LAYOUT for family in families], bool)
    pieces = np.flatnonzero(wanted[job.pieces.label] & ledger.piece_is_held)
    if not len(pieces):
        return
    spent_ns = float(job.pieces.time[pieces].sum())
    calls_per_step = int(job.pieces.calls[pieces].sum()) // int(ledger.present.sum())
    longest = int(pieces[job.pieces.longest[pieces].argmax()])
    yield _kernel_cost(
        FindingKind.LAYOUT_CHANGES,
        ranks=job.ranks,
        change=ledger.change(Savings(pieces, ledger.left(pieces))),
        claim=(
            f"Layout changes take {percent(spent_ns / compute_ns)} of compute: {count(calls_per_step, 'kernel')} "
            f"{ledger.per_step} that only transpose data."
        ),
        advice=_CHANNELS_LAST if Family.CONVOLUTION in families else _FOLD_LAYOUTS,
        evidence=(piece_evidence(job, longest, "it does no arithmetic"),),
    )


def _tiny_kernels(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    in_steps = _in_steps(ledger, job.kernel_shapes.tiny_runs)
    runs = Pieces(*(column[in_steps] for column in job.kernel_shapes.tiny_runs))
    if not len(runs.node):
        return
    calls_per_step = max(int(runs.calls.sum()) // int(ledger.present.sum()), 1)
    saved_ns = sum_by(*job.kernel_shapes.tiny_saved, len(job.work))
    longest = int(runs.calls.argmax())
    evidence = piece_evidence(
        job,
        longest,
        note=f"it begins with {job.labels[runs.label[longest]].name[:_KERNEL_NAME_LENGTH]}",
        pieces=runs,
        event=f"a run of {runs.calls[longest]:,} tiny kernels",
    )
    yield _kernel_cost(
        FindingKind.TINY_KERNELS,
        ranks=ledger.ranks(np.unique(job.node_row[runs.node])),
        change=Change(np.where(ledger.holds(job.nodes.step), saved_ns, 0)),
        claim=(
            f"{count(calls_per_step, 'kernel')} {ledger.per_step} last under {duration(TINY_NS / 1000)} each and come "
            f"in runs of {LEAST_RUN} or more, which could be fused."
        ),
        advice=_fusing_advice(ledger),
        evidence=(evidence,),
    )


def _fusing_advice(ledger: Ledger) -> str:
    graphs = "" if ledger.uses_graphs else ', or replay them as CUDA graphs (mode="reduce-overhead")'
    optimiser = " In an optimiser, pass fused=True." if ledger.trains else ""
    return f"Fuse them with torch.compile{graphs}.{optimiser}"
