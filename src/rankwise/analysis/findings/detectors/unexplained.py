"""Imbalance that no other detector explains. It keeps a job from being called healthy only because none fired."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings.evidence import largest_first, piece_evidence, worst_wait
from rankwise.analysis.findings.imbalance import Account, account_for_imbalance, has_small_remainder
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Caveat, Suspect
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Confidence, FindingKind
from rankwise.core.arrays import Floats, sum_by
from rankwise.core.text import a_step, duration, numbered, percent

# A rank that costs this share of the step is not cleared, even if that could be jitter.
_TOO_COSTLY_TO_CLEAR = 0.045
_MOST_TRIED = 3  # ranks, since each takes a replay
_NEAR_THE_WORST = 0.33  # the share of the worst rank's part, from which another is named too

_TOO_NOISY = "the ranks vary too much to tell that from jitter. Record more steps"
_CORES_WANDER = "a core's speed wanders as much. Record again over more steps, and see whether the same rank is late"


def find_unexplained_waits(ledger: Ledger) -> Iterator[Suspect]:
    if not ledger.comparable:
        return
    job, account = ledger.job, account_for_imbalance(ledger)
    ledger.imbalance = account.imbalance
    if has_small_remainder(account.imbalance, ledger.steps):
        ledger.doubt = ledger.doubt or _costly_rank(ledger, account)
        return

    excess = _costly_excess(ledger, account)
    nodes = np.flatnonzero(excess)
    by_row = sum_by(job.node_row[nodes], excess[nodes], len(job.ranks))
    ranks = ledger.ranks(np.flatnonzero(by_row >= _NEAR_THE_WORST * by_row.max()))
    in_worst = np.flatnonzero(job.pieces.node == excess.argmax())
    piece = int(in_worst[job.pieces.time[in_worst].argmax()])
    yield Suspect(
        kind=FindingKind.UNEXPLAINED_WAIT,
        ranks=ranks,
        cause=None,
        claim=f"The job waits for {numbered('rank', ranks)}, and no one cause in the traces explains why.",
        advice=(
            f"Set `rankwise ops --rank {ranks[0]}` against the same for another rank, and look at the evidence in "
            f"`rankwise timeline`. If that shows nothing, record more steps{_more_detail(ledger)}."
        ),
        evidence=(
            piece_evidence(job, piece, f"{duration(excess.max() / 1000)} more here than on its peers"),
            *worst_wait(ledger, ranks),
        ),
        change=account.unexplained,
        blames=True,
        caveats=(
            Caveat(
                Confidence.MEDIUM if job.has_device else Confidence.LOW,
                "The loss is measured, but its cause is unknown.",
            ),
        ),
        sporadic=True,
        baseline=ledger.study.baseline + account.explained,
        hides_others=False,
    )


def _costly_excess(ledger: Ledger, account: Account) -> Floats:
    """By node. Excess that the job waits for is on the critical path. Elsewhere it may only be a victim's waiting."""
    excess = np.maximum(np.broadcast_to(account.unexplained.saved, ledger.job.work.shape), 0)
    critical = np.zeros(len(excess), bool)
    critical[ledger.study.replay.critical_edges.target] = True
    if excess[critical].sum() > ledger.least_ns * ledger.width:
        return np.where(critical, excess, 0)
    return excess


def _more_detail(ledger: Ledger) -> str:
    """The flags that would make a new recording say more than this one."""
    flags = []
    if not ledger.study.has_stacks:
        flags.append("--stacks")
    if not ledger.study.has_shapes:
        flags.append("--shapes")
    return f" with {' and '.join(flags)}" if flags else ""


def _costly_rank(ledger: Ledger, account: Account) -> str | None:
    """A doubt about the all-clear, if one rank's part of the jitter costs too much."""
    job, least_ns = ledger.job, _TOO_COSTLY_TO_CLEAR * ledger.step_ns
    nodes = np.flatnonzero(account.jitter_excess)
    by_row = sum_by(job.node_row[nodes], account.jitter_excess[nodes], len(job.ranks)) / ledger.width
    # Between two ranks, each is measured from their middle.
    times = 2 if len(job.ranks) == 2 else 1
    for row in largest_first(by_row, _MOST_TRIED):
        if times * by_row[row] < least_ns:
            break
        change = Change(np.where(job.node_row == row, times * account.jitter_excess, 0))
        gain_ns = ledger.gain_ns(change, given=account.explained + account.unexplained, sporadic=True)
        if gain_ns >= least_ns:
            return (
                f"rank {job.ranks[row]} cost {percent(gain_ns / ledger.step_ns)} of "
                f"{a_step(ledger.steps.kind)}, but {_TOO_NOISY if job.has_device else _CORES_WANDER}"
            )
    return None
