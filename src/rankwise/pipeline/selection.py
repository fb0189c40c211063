"""Chooses the ranks and steps of a merged timeline, so that a viewer can open it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import AnalysisData
from rankwise.analysis.study import Study
from rankwise.core.errors import RankwiseError
from rankwise.core.text import numbered

_ALL_RANKS_UP_TO = 16
# A larger job is cut down to at most as many ranks, made up of these.
_MOST_CULPRITS = 8
_MOST_FROM_EVIDENCE = 4
_MOST_PEERS = 4
_FINDINGS_WITH_EVIDENCE = 2  # the first few, whose evidence is shown
# Counted in the source files. This many come to about 250 MB of JSON, and viewers are reported to fail from 500 MB.
_MOST_EVENTS = 1_500_000


class Selection(NamedTuple):
    ranks: list[int]
    steps: set[int] | None  # None for the whole of each trace


def select(study: Study, result: AnalysisData, ranks: Iterable[int] | None, steps: Iterable[int] | None) -> Selection:
    chosen = sorted(set(ranks)) if ranks is not None else _default_ranks(study, result)
    if not chosen:
        raise RankwiseError("No ranks were chosen. Name some, or leave the choice out.")
    known = sorted({step.number for rank in result.ranks for step in rank.steps})
    if steps is None:
        return Selection(chosen, _default_steps(study, result, set(chosen), known))
    wanted = set(steps) & set(known)
    if not wanted:
        hint = f"Choose among {numbered('step', known)}." if known else "The traces mark no steps."
        raise RankwiseError(f"None of those steps is in the traces. {hint}")
    return Selection(chosen, wanted)


def _default_steps(study: Study, result: AnalysisData, ranks: set[int], known: list[int]) -> set[int] | None:
    """As many steps in a row as fit, around the first that any evidence names. None if all of them fit."""
    recordings = [recording for window in study.recordings for recording in window if recording.rank in ranks]
    event_count = sum(recording.summary.damage.event_count for recording in recordings)
    fitting = max(len(known) * _MOST_EVENTS // max(event_count, 1), 1)
    if fitting >= len(known):
        return None
    cited = [evidence.step for finding in result.findings for evidence in finding.evidence if evidence.step in known]
    middle = known.index(cited[0]) if cited else len(known) // 2
    first = min(max(middle - fitting // 2, 0), len(known) - fitting)
    return set(known[first : first + fitting])


def _default_ranks(study: Study, result: AnalysisData) -> list[int]:
    """The culprits, the ranks in the evidence, and a few peers to compare them with."""
    everyone = [rank.rank for rank in result.ranks]
    if len(everyone) <= _ALL_RANKS_UP_TO:
        return everyone
    culprits = _culprits(result, everyone)
    cited = [evidence.rank for finding in result.findings[:_FINDINGS_WITH_EVIDENCE] for evidence in finding.evidence]
    return sorted({*culprits, *cited[:_MOST_FROM_EVIDENCE], *_peers(study, culprits, everyone)})


def _culprits(result: AnalysisData, everyone: list[int]) -> list[int]:
    """Equally many from each finding that blames ranks. If there are none, the first rank of the critical path."""
    blaming = [finding for finding in result.findings if not finding.upper_bound]
    per_finding = max(_MOST_CULPRITS // max(len(blaming), 1), 1)
    blamed = [rank for finding in blaming for rank in finding.ranks[:per_finding]]
    traced = [rank for rank in blamed[:_MOST_CULPRITS] if rank in everyone]
    return traced or list(result.critical_path.by_rank)[:1]


def _peers(study: Study, culprits: list[int], everyone: list[int]) -> list[int]:
    """One from each group of the first culprit, and then ranks spread over the job."""
    neighbours = []
    for group in study.job.groups:
        if culprits and group.members and culprits[0] in group.members:
            neighbours.append(next((rank for rank in group.members if rank not in culprits), -1))
    spread = [everyone[index] for index in np.linspace(0, len(everyone) - 1, _MOST_PEERS).astype(int).tolist()]
    candidates = dict.fromkeys([*neighbours[:_MOST_PEERS], *spread])  # each once, in order
    return [rank for rank in candidates if rank in everyone and rank not in culprits][:_MOST_PEERS]
