"""Time in which the job stands still for something that the trace names: input, compiling, saving or the allocator.

Where most ranks stall it is a cost of them all. Where only some do, they hold the others back.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import SAVE_IN_THE_BACKGROUND, STOP_RECOMPILING
from rankwise.analysis.findings.evidence import largest_pieces, worst_wait
from rankwise.analysis.findings.fixes import fix_for
from rankwise.analysis.findings.ledger import COSTS, Ledger
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Mask
from rankwise.core.text import count, duration, numbered, short_name

_STALLED = 0.1  # a rank stalls in a step if it has this share of the longest stall
_LAST_WARM_UP_STEP = 1  # by the step's number: compiling up to here may be the first compilation

LOAD_AHEAD = (
    "Load ahead of the step: raise num_workers and prefetch_factor, set pin_memory=True and persistent_workers=True, "
    "and move decoding or tokenising out of the main loop."
)
LOADER_RESTARTS = (
    "A wait in some steps only is often a loader that starts its workers for a new epoch: set persistent_workers=True. "
    "Otherwise look for outsized samples and slow storage, and raise prefetch_factor."
)
_KEEP_MEMORY_CACHED = (
    "PyTorch's allocator should serve a steady job from its cache. Check that PYTORCH_NO_CUDA_MEMORY_CACHING is unset "
    "and that nothing calls empty_cache(). Otherwise memory is so short that it frees its cache and retries, which "
    "num_alloc_retries in torch.cuda.memory_stats() shows: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or "
    "use less memory."
)
_HOW_OFTEN = Caveat(
    Confidence.MEDIUM,
    "The gain is averaged over the recorded steps. Over a whole run it depends on how often this happens.",
)
_FIRST_COMPILATION = Caveat(Confidence.LOW, "This may be the first compilation. Record later steps to be sure.")


class _Stall(NamedTuple):
    cause: Cause
    savings: Savings
    rows: list[int]  # the ranks that stall
    steps: Mask  # by the ledger's column: some rank stalls in it
    typical_us: float  # on a rank that stalls, in a step in which it does


def find_stalls(ledger: Ledger) -> Iterator[Suspect]:
    job = ledger.job
    if stall := _stall(ledger, Cause.DATA_LOADING):
        is_rare = 2 * stall.steps.sum() < ledger.width
        yield _suspect(
            ledger,
            stall,
            kind=FindingKind.INPUT_BOUND,
            subject="Waiting for input takes",
            advice=LOADER_RESTARTS if is_rare else LOAD_AHEAD,
            caveats=[_HOW_OFTEN] if is_rare else [],
            may_blame=False,  # ranks that load nothing are no measure for those that do
        )
    if stall := _stall(ledger, Cause.COMPILE):
        caveats = [] if stall.steps.all() else [_HOW_OFTEN]
        if job.steps.number[ledger.columns[stall.steps]].max() <= _LAST_WARM_UP_STEP:
            caveats.append(_FIRST_COMPILATION)
        yield _suspect(
            ledger,
            stall,
            kind=FindingKind.RECOMPILE,
            subject="Compiling takes",
            advice=STOP_RECOMPILING,
            caveats=caveats,
        )
    if stall := _stall(ledger, Cause.CHECKPOINT):
        yield _suspect(
            ledger,
            stall,
            kind=FindingKind.CHECKPOINT_STALL,
            subject="Saving checkpoints takes",
            advice=SAVE_IN_THE_BACKGROUND,
            caveats=[],
        )
    if stall := _stall(ledger, Cause.ALLOCATOR):
        stall, subject = _as_driver_calls(ledger, stall)
        caveats = [] if stall.steps.all() else [_HOW_OFTEN]
        yield _suspect(
            ledger,
            stall,
            kind=FindingKind.ALLOCATOR_STALL,
            subject=subject,
            advice=_KEEP_MEMORY_CACHED,
            caveats=caveats,
        )


def _stall(ledger: Ledger, cause: Cause) -> _Stall | None:
    job = ledger.job
    savings = ledger.all_of(job.pieces_with_cost(*COSTS[cause]))
    node = job.pieces.node[savings.pieces]
    spent: Floats = job.by_row_and_step(job.node_row[node], job.nodes.step[node], savings.amount)[:, ledger.columns]
    if spent.max() < 1:
        return None
    struck = spent > _STALLED * spent.max()
    return _Stall(
        cause=cause,
        savings=savings,
        rows=np.flatnonzero(struck.any(1)).tolist(),
        steps=struck.any(0),
        typical_us=float(spent[struck].mean()) / 1000,
    )


def _as_driver_calls(ledger: Ledger, stall: _Stall) -> tuple[_Stall, str]:
    """The stall in terms that can be checked against the trace: the calls of one function, and their whole time."""
    study, ranks = ledger.study, ledger.ranks(stall.rows)
    totals: dict[str, Floats] = defaultdict(lambda: np.zeros(2))  # by function: its time and its calls
    for recording in study.compared:
        allocator = recording.summary.allocator
        if allocator and recording.rank in ranks:
            counted = np.isin(study.positions(recording), ledger.columns[stall.steps])
            totals[allocator.name] += (allocator.time[counted].sum(), allocator.calls[counted].sum())
    name = max(totals, key=lambda name: float(totals[name][0]))
    time_ns, calls = totals[name] / (len(ranks) * stall.steps.sum())
    number = max(round(calls), 1)
    verb = "takes" if number == 1 else "take"
    subject = f"The allocator stalls the device: {count(number, 'call')} of {short_name(name)} {verb}"
    return stall._replace(typical_us=time_ns / 1000), subject


def _suspect(
    ledger: Ledger,
    stall: _Stall,
    *,
    kind: FindingKind,
    subject: str,
    advice: str,
    caveats: list[Caveat],
    may_blame: bool = True,
) -> Suspect:
    job, cause, ranks = ledger.job, stall.cause, ledger.ranks(stall.rows)
    blames = may_blame and ledger.comparable and len(ranks) < len(job.ranks)
    who = "every rank" if len(ranks) == len(job.ranks) > 1 else numbered("rank", ranks)
    evidence = largest_pieces(job, stall.savings, "the main thread does nothing else meanwhile")
    if blames:
        evidence += worst_wait(ledger, ranks)
    ending = ", which holds the job back." if blames else "."
    # Without the calls that free memory, the host would not wait for the device in them either.
    no_syncs = Change(dropped=frozenset({Dependency.ALLOCATOR} if cause is Cause.ALLOCATOR else ()))
    return Suspect(
        kind=kind,
        ranks=ranks,
        cause=cause,
        claim=f"{subject} {duration(stall.typical_us)} {ledger.when(stall.steps)} on {who}{ending}",
        advice=advice,
        evidence=evidence,
        change=ledger.change(stall.savings) + no_syncs,
        blames=blames,
        explains=stall.savings,
        caveats=tuple(caveats),
        fix=fix_for(job, cause, ranks),
        steps=ledger.steps_unless_all(stall.steps),
        sporadic=not stall.steps.all() and may_blame,
    )
