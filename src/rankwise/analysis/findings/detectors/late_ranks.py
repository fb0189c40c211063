"""What the detectors say of ranks that are late with their own work, always or in some steps."""

import numpy as np

from rankwise.analysis.findings.confidence import host_advice, host_caveats
from rankwise.analysis.findings.evidence import differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.fixes import collects_together, fix_for
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.savings import shared_out
from rankwise.analysis.findings.suspect import Caveat, Savings, Suspect
from rankwise.analysis.job.model import Job
from rankwise.analysis.results import Cause, Confidence, Difference, Evidence, FindingKind
from rankwise.core.arrays import Mask, any_by_column, median
from rankwise.core.text import capitalised, duration, listing, numbered, percent, printable
from rankwise.traces.vocabulary import is_built_in

# A rank whose matrix products hold this much more arithmetic than its peers' has more work, not a slower device.
_MORE_WORK = 1.05
_BEYOND_ITS_WORK = 1.25  # times as slow as its arithmetic explains, for its device to be in question too
_MORE_CALLS = 1.25  # longer inputs take as many calls, so with this many times as many it runs more passes
# On a virtual machine, one of two healthy ranks' cores ran the same arithmetic up to 1.32 times as slowly for seconds,
# and half as slowly again for a step or two.
CORES_WANDER = 1.4
_CORES_WANDER_IN_A_STEP = 1.6
_FEW_OF_THE_PEERS = 0.25  # late ranks that are at most this share of their peers are not all waiting for another
_MOSTLY_EXTRA = 0.6  # the share of its excess that is in work which its peers do not run
_EVENLY_SLOWER = 1.5  # no kernel is slowed by more than this many times as much as all of them are
_HOST_NAME_LENGTH = 60

_SUBJECTS = {
    Cause.COMPUTE: "compute",
    Cause.DATA_LOADING: "data loader",
    Cause.GC: "garbage collection",
    Cause.CHECKPOINT: "checkpoint saving",
    Cause.COMPILE: "recompiling",
    Cause.HOST: "unexplained CPU time",
}
SAVE_IN_THE_BACKGROUND = (
    "Save less often, or in the background. That gains less than the whole: training still waits for a copy, and the "
    "writer needs a free core. Unless it has alone=True, rankwise.checkpoint.save must be called by every rank with "
    "one path, and each then writes a part. Read it back with rankwise.checkpoint.load."
)
STOP_RECOMPILING = (
    "Run with TORCH_LOGS=recompiles to see which guard fails, then pad the inputs or mark the dimension that varies "
    "with torch._dynamo.mark_dynamic."
)
UNEVEN_GARBAGE = (
    "The ranks already collect together, but some have more to go through. Find what builds many Python objects within "
    "a step, such as parsing a shard, and move it to the loader's workers."
)
ADVICE_BY_CAUSE = {
    Cause.DATA_LOADING: (
        "Check what differs in that rank's input: its shard's file sizes, its storage mount, and the cores left for "
        "its loader's workers. More num_workers or a higher prefetch_factor can hide the rest."
    ),
    Cause.GC: (
        "Find what that rank allocates and the others do not, such as logging or metrics. Or let all ranks "
        "collect rarely, and at the same step."
    ),
    Cause.CHECKPOINT: SAVE_IN_THE_BACKGROUND,
    Cause.COMPILE: STOP_RECOMPILING,
}
LOOK_AT_THE_HOST = "Look for work that only that rank does (logging, evaluation) and for other processes on its cores."
_NAME_THE_CODE = "To name the code, record again with --stacks or with_stack=True, or run py-spy on that process."
_SLOW_DEVICE = (
    "Nearly all its kernels are slower by the same factor, which points to the device. While the job runs, run "
    "`rankwise doctor` on {host}: it checks for throttling and errors. If that passes, check whether another process "
    "shares the device{batches}."
)
_COMPARE_INPUTS = (
    "Compare the inputs of that work on this rank and on a peer ({how}). If the shapes differ, balance the data. If "
    "not, save `rankwise doctor --json` on {host} and on its peers' hosts, and compare their {hardware} and versions "
    "with `rankwise doctor FILE...`."
)
_BALANCE_INPUTS = (
    "The shapes show that it is given more work, so its hardware is not at fault. Deal the inputs out evenly: balance "
    "the shards, or pack or bucket sequences by length."
)
_EXTRA_PASSES = (
    "In those steps it runs more passes than its peers, as when one rank alone evaluates or samples. Run that less "
    "often, move it out of the job, or share it out, which gains less."
)


def straggler(ledger: Ledger, cause: Cause, struck: Mask, savings: Savings, reference: Mask) -> Suspect:
    """`struck` has the cells in which the ranks are late, and `reference` those that they are set against."""
    job, matrix = ledger.job, ledger.matrix(cause)
    rows = np.flatnonzero(struck.any(1)).tolist()
    ranks = ledger.ranks(rows)
    steps = any_by_column(struck)
    cells = struck & ~np.isnan(matrix)
    late_us = float(np.mean(matrix[cells])) / 1000
    peers_us = float(np.mean(matrix[reference])) / 1000
    slowdown = late_us / max(peers_us, 1e-9)

    found = differences(ledger, cause, cells, reference)
    advice = _advice(ledger, rows, cause, found, slowdown)
    detail = mostly_in(found, late_us - peers_us) if cause in (Cause.COMPUTE, Cause.HOST) else ""
    evidence = worst_pieces(ledger, savings, most=2) + worst_wait(ledger, ranks)
    # More arithmetic has to be done somewhere, so fixing that moves it to the peers. Extra passes can be dropped.
    work_ratio = arithmetic_ratio(ledger, cells, reference) if cause is Cause.COMPUTE else 1.0
    if work_ratio > _MORE_WORK:
        detail += f", with {percent(work_ratio - 1)} more arithmetic to do"
        if job.has_device and slowdown > _BEYOND_ITS_WORK * work_ratio:
            detail += ", which explains only part of that"
            savings = shared_out(ledger, savings, share=(work_ratio - 1) / (slowdown - 1))
        elif not steps.all() and _calls_ratio(ledger, cells, reference) > _MORE_CALLS:
            advice = _EXTRA_PASSES
        else:
            savings = shared_out(ledger, savings)
            advice = _BALANCE_INPUTS

    caveats: list[Caveat] = []
    if not steps.all():
        caveats.append(Caveat(Confidence.MEDIUM, "It is late in some steps only, and the gain is spread over all."))
    peers_time = duration(peers_us) if peers_us else "none"
    whose = "its" if len(rows) == 1 else "their"
    return late_suspect(
        ledger,
        kind=FindingKind.STRAGGLER,
        cause=cause,
        struck=struck,
        savings=savings,
        claim=(
            f"{subject_of(job, rows, cause)} holds the job back: it takes {duration(late_us)} {ledger.when(steps)}, "
            f"against {peers_time} on {whose} peers{detail}."
        ),
        advice=advice,
        evidence=evidence,
        found=found,
        caveats=caveats,
    )


def late_suspect(
    ledger: Ledger,
    *,
    kind: FindingKind,
    cause: Cause,
    struck: Mask,
    savings: Savings,
    claim: str,
    advice: str,
    evidence: tuple[Evidence, ...],
    found: tuple[Difference, ...],
    caveats: list[Caveat],
) -> Suspect:
    """A suspect that blames the ranks of the struck cells, and explains the time that fixing them would save."""
    ranks, steps = ledger.ranks(np.flatnonzero(struck.any(1))), any_by_column(struck)
    overhead = host_caveats(ledger.study, Confidence.MEDIUM) if cause is Cause.HOST else ()
    return Suspect(
        kind=kind,
        ranks=ranks,
        cause=cause,
        claim=claim,
        advice=advice,
        evidence=evidence,
        change=ledger.change(savings),
        blames=True,
        explains=savings,
        differences=found,
        caveats=(*overhead, *caveats),
        fix=fix_for(ledger.job, cause, ranks),
        steps=ledger.steps_unless_all(steps),
        sporadic=not steps.all(),
    )


def could_be_waiting(job: Job, cause: Cause) -> bool:
    """A wait that went unnoticed looks like host time, and on shared cores a victim's operators run slower."""
    return cause is Cause.HOST or (cause is Cause.COMPUTE and not job.has_device)


def is_at_fault(ledger: Ledger, cause: Cause, late: Mask, reference: Mask) -> bool:
    """Whether the late cells are the cause of any waiting, and not its victims."""
    if cause is Cause.COMPUTE and not ledger.job.has_device and _could_be_its_core(ledger, late, reference):
        return False
    if not could_be_waiting(ledger.job, cause) or ledger.waits_less(late, reference):
        return True
    # Behind another fault it waits as long as the rest. But an unnoticed wait for that fault would be on most ranks.
    is_rare = late.sum(0).max() <= _FEW_OF_THE_PEERS * (late | reference).any(1).sum()
    return bool(ledger.job.has_device and is_rare and any(suspect.blames for suspect in ledger.suspects))


def _could_be_its_core(ledger: Ledger, late: Mask, reference: Mask) -> bool:
    """Whether it runs the same arithmetic as its peers, and no more slowly than a healthy core sometimes does."""
    matrix = ledger.matrix(Cause.COMPUTE)
    late, reference = late & ~np.isnan(matrix), reference & ~np.isnan(matrix)
    if not late.any() or not reference.any() or arithmetic_ratio(ledger, late, reference) > _MORE_WORK:
        return False
    wander = CORES_WANDER if late.any(0).all() else _CORES_WANDER_IN_A_STEP
    found = differences(ledger, Cause.COMPUTE, late, reference)
    excess_us = np.array([work.own_us - work.peers_us for work in found])
    is_alike = np.array([is_built_in(work.name) and work.own_us < wander**2 * work.peers_us for work in found], bool)
    slowdown = matrix[late].mean() / max(matrix[reference].mean(), 1)
    return bool(slowdown < wander and excess_us[is_alike].sum() > _MOSTLY_EXTRA * excess_us.sum())


def arithmetic_ratio(ledger: Ledger, cells: Mask, reference: Mask) -> float:
    """The FLOPs of some cells over those of the reference cells. It is 1 where the traces have no shapes."""
    totals = ledger.job.steps.flops[:, ledger.columns]
    usual = median(totals[reference])
    return float(totals[cells].mean()) / usual if usual and cells.any() else 1.0


def _calls_ratio(ledger: Ledger, cells: Mask, reference: Mask) -> float:
    pieces = ledger.pieces(Cause.COMPUTE)
    calls = ledger.totals(pieces, ledger.job.pieces.calls[pieces])
    return float(calls[cells].mean()) / max(median(calls[reference]), 1)


def subject_of(job: Job, rows: list[int], cause: Cause) -> str:
    ranks = numbered("rank", (job.ranks[row] for row in rows))
    if len(rows) == 1:
        return capitalised(f"{ranks}'s {_SUBJECTS[cause]}")
    subject = "data loading" if cause is Cause.DATA_LOADING else _SUBJECTS[cause]
    host = job.hosts[rows[0]]
    if host and rows == [row for row, name in enumerate(job.hosts) if name == host]:
        return capitalised(f"{subject} on {ranks}, all of host {printable(host)},")
    return capitalised(f"{subject} on {ranks}")


def extra_work_advice(ledger: Ledger, rank: int) -> str:
    record = "" if ledger.study.has_stacks else "record with --stacks and "
    return (
        "Its peers do not run that work at all. Look for code under a test of the rank, such as logging or metrics, "
        f"and run it less often, or share it out. To find the line, {record}run `rankwise ops --rank {rank}`."
    )


def _advice(ledger: Ledger, rows: list[int], cause: Cause, found: tuple[Difference, ...], slowdown: float) -> str:
    job, study = ledger.job, ledger.study
    if cause is Cause.HOST:
        return host_advice(study, LOOK_AT_THE_HOST if study.has_stacks else f"{LOOK_AT_THE_HOST} {_NAME_THE_CODE}")
    if cause is Cause.GC and collects_together(job):
        return UNEVEN_GARBAGE
    if cause is not Cause.COMPUTE:
        return ADVICE_BY_CAUSE[cause]
    only_here_us = sum(work.own_us for work in found if not work.peers_us)
    if only_here_us > _MOSTLY_EXTRA * sum(work.own_us - work.peers_us for work in found):
        return extra_work_advice(ledger, job.ranks[rows[0]])
    names = sorted({printable(name[:_HOST_NAME_LENGTH]) for row in rows if (name := job.hosts[row])})
    host = listing(names) or f"the host of {numbered('rank', ledger.ranks(rows))}"
    evenly = all(work.own_us - work.peers_us <= _EVENLY_SLOWER * (slowdown - 1) * work.peers_us for work in found)
    if job.has_device and evenly:
        batches = "" if job.steps.flops.any() else ", and whether it gets larger batches"
        return _SLOW_DEVICE.format(host=host, batches=batches)
    how = "`rankwise ops --rank N`" if study.has_shapes else "record with --shapes"
    return _COMPARE_INPUTS.format(how=how, host=host, hardware="device" if job.has_device else "cores")
