"""The time that a pipeline's stages stand idle while it fills and drains."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings.evidence import longest_part, part_evidence
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Suspect
from rankwise.analysis.job.replay import Change
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.results import FindingKind
from rankwise.core.collectives import Kind
from rankwise.core.text import duration

# Every pipeline has a bubble, and shrinking it costs memory or a larger batch.
_ATTAINABLE = 1 / 20

_IN_TRAINING = (
    "Use more micro-batches per step, or an interleaved or zero-bubble schedule from torch.distributed.pipelining."
)
_IN_SERVING = "Keep more batches in flight, so that every stage has one to work on."


def find_bubble(ledger: Ledger) -> Iterator[Suspect]:
    job, stage = ledger.job, ledger.study.layout.stage
    waits = np.where(job.of_kind(Kind.SEND)[job.parts.collective], job.parts.wait, 0)
    longest = longest_part(ledger, waits)
    if stage is None or longest is None:
        return
    yield Suspect(
        kind=FindingKind.PIPELINE_BUBBLE,
        ranks=job.ranks,
        cause=None,
        claim=f"The pipeline's {max(stage) + 1} stages stand idle while it fills and drains.",
        advice=_IN_TRAINING if ledger.trains else _IN_SERVING,
        evidence=(part_evidence(job, longest, f"waits {duration(waits[longest] / 1000)} for a neighbouring stage"),),
        change=Change(dropped=frozenset({Dependency.POINT_TO_POINT})),
        blames=False,
        net_of=ledger.without_named_costs,
        attainable=_ATTAINABLE,
    )
