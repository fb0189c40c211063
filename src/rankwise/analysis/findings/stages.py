"""Pipeline stages that have more work than the others."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.findings import advice
from rankwise.analysis.findings.contrast import persistent
from rankwise.analysis.findings.evidence import differences, mostly_in, worst_pieces, worst_wait
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import LEAST_SHARE, Caveat, Suspect
from rankwise.analysis.results import Cause, Confidence, FindingKind
from rankwise.core.arrays import Floats, Ints, groups, median, median_along
from rankwise.core.text import duration, numbered


def find_slow_stages(ledger: Ledger) -> Iterator[Suspect]:
    stage = ledger.study.layout.stage
    if stage is None:
        return
    stages = dict(groups(np.array(stage)))
    matrix = ledger.matrix(Cause.COMPUTE)
    work = np.stack([median_along(matrix[rows], 0, lower=True) for rows in stages.values()])
    if ledger.sliced:
        work = np.repeat(work.mean(1, keepdims=True), ledger.width, 1)
    high, effect, _ = persistent(work, ledger.opens)
    high &= effect * ledger.columns_per_step > 0.5 * LEAST_SHARE * ledger.study.period_ns
    others = np.concatenate([rows for rows, own in zip(stages.values(), high, strict=True) if not own])
    level = np.nan_to_num(median_along(work, 1))
    for index, (number, rows) in enumerate(stages.items()):
        if high[index]:
            yield _slow_stage(ledger, number, rows, others, matrix, float(level[index]), level[~high])


def _slow_stage(
    ledger: Ledger, number: int, rows: Ints, others: Ints, matrix: Floats, own_ns: float, others_ns: Floats
) -> Suspect:
    job, usual_ns = ledger.job, median(others_ns)
    cells, reference = (ledger.cells(each) & ~np.isnan(matrix) for each in (rows, others))
    excess = np.where(ledger.cells(rows), own_ns - usual_ns, 0.0)
    relief = ledger.relieve(Cause.COMPUTE, excess, reference, by_place=False)
    own, theirs = ledger.pieces(Cause.COMPUTE, cells), ledger.pieces(Cause.COMPUTE, reference)
    found = differences(ledger, own, int(cells.sum()), theirs, int(reference.sum()))
    own_us, usual_us = (each * ledger.columns_per_step / 1000 for each in (own_ns, usual_ns))
    hosts = {job.hosts[row] for row in rows}
    caveats = []
    if len(rows) == 1 or (len(hosts) == 1 and None not in hosts and len(set(job.hosts)) > 1):
        part = "rank" if len(rows) == 1 else "host"
        caveats.append(
            Caveat(Confidence.MEDIUM, f"The stage is one {part}, so slow hardware there would look the same.")
        )
    kept = len(others_ns) / (len(others_ns) + 1)
    evidence = worst_pieces(ledger, relief, 2) + worst_wait(ledger.study, rows.tolist())
    ledger.claim(relief)
    return Suspect(
        kind=FindingKind.SLOW_STAGE,
        rows=rows.tolist(),
        cause=Cause.COMPUTE,
        change=ledger.change(relief),
        claim=(
            f"Pipeline stage {number} ({numbered('rank', (job.ranks[row] for row in rows))}) has more work than the "
            f"others: {duration(own_us)} of compute {job.per_step} against {duration(usual_us)}"
            f"{mostly_in(found, own_us - usual_us)}."
        ),
        advice=f"{advice.BY_KIND[FindingKind.SLOW_STAGE]} Moving the work wins about {kept:.0%} of that gain.",
        evidence=evidence,
        differences=found,
        caveats=tuple(caveats),
    )
