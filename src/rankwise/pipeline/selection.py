"""Chooses the ranks and steps of a merged timeline, so that a viewer can open it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import AnalysisData
from rankwise.analysis.study import Study
from rankwise.core.errors import RankwiseError
from rankwise.core.text import numbered

_ALL_RANKS_UP_TO = 16
_CULPRITS, _PEERS = 8, 4
# Counted in the source files. This many come to about 250 MB of JSON, and viewers are reported to fail from 500 MB.
_MOST_EVENTS = 1_500_000


class Selection(NamedTuple):
    ranks: list[int]
    steps: set[int] | None  # None for the whole of each trace


def select(study: Study, result: AnalysisData, ranks: Iterable[int] | None, steps: Iterable[int] | None) -> Selection:
    chosen = sorted(set(ranks)) if ranks is not None else _telling_ranks(study, result)
    if not chosen:
        raise RankwiseError("No ranks were chosen. Name some, or leave the choice out.")
    known = sorted({step.number for rank in result.ranks for step in rank.steps})
    if steps is not None:
        if not (wanted := set(steps) & set(known)):
            hint = f"Choose among {numbered('step', known)}." if known else "The traces mark no steps."
            raise RankwiseError(f"None of those steps is in the traces. {hint}")
        return Selection(chosen, wanted)
    kept = set(chosen)
    recordings = [each for window in study.recordings for each in window if each.rank in kept]
    fitting = max(len(known) * _MOST_EVENTS // max(sum(each.summary.damage.event_count for each in recordings), 1), 1)
    if fitting >= len(known):
        return Selection(chosen, None)
    telling = [each.step for finding in result.findings for each in finding.evidence if each.step in known]
    middle = known.index(telling[0]) if telling else len(known) // 2
    first = min(max(middle - fitting // 2, 0), len(known) - fitting)
    return Selection(chosen, set(known[first : first + fitting]))


def _telling_ranks(study: Study, result: AnalysisData) -> list[int]:
    """The culprits, the ranks in the evidence, and a few peers: from their groups first, then spread over the job."""
    everyone = [rank.rank for rank in result.ranks]
    if len(everyone) <= _ALL_RANKS_UP_TO:
        return everyone
    blaming = [finding for finding in result.findings if not finding.upper_bound]
    culprits = [rank for finding in blaming for rank in finding.ranks[: max(_CULPRITS // len(blaming), 1)]][:_CULPRITS]
    culprits = [rank for rank in culprits if rank in everyone] or list(result.critical_path.by_rank)[:1]
    seen = [each.rank for finding in result.findings[:2] for each in finding.evidence]
    groups = [group.members or () for group in study.job.groups if culprits and culprits[0] in (group.members or ())]
    neighbours = [next((rank for rank in members if rank not in culprits), -1) for members in groups][:_PEERS]
    spread = [everyone[index] for index in np.linspace(0, len(everyone) - 1, _PEERS).astype(int).tolist()]
    peers = [rank for rank in dict.fromkeys([*neighbours, *spread]) if rank in everyone and rank not in culprits]
    return sorted({*culprits, *seen[:_PEERS], *peers[:_PEERS]})
