"""Finds the steps that make a server's tail latency, and gives each a cause.

A step is slow if it takes clearly longer than the quick steps with as many tokens or, failing that, than the median of
its kind. A decode is also slow, for the requests in it, if prefills ran since the decode before it. The first cause
that fits is taken.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.serving import Component
from rankwise.analysis.results import SlowCause, SlowSteps
from rankwise.analysis.serving.steps import ServingSteps
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, groups, median
from rankwise.traces.markers import DECODE, MIXED, PREFILL

FEWEST_STEPS = 3  # of one kind, before any of them can be called slow
# A slow step is this share longer than the median, and this many median deviations.
_LEAST_EXCESS_SHARE = 0.2
_LEAST_DEVIATIONS = 5
# A cause must account for this share of the excess. A late rank must also be behind most of the waiting.
_EXPLAINS = 0.5
_MOST_WAITS = 0.6
_EXPLAINS_OUTSIDE_GRAPH = 0.9  # there the hosts set the pace, and the slowest of them always looks late
_IN_GRAPH, _OUTSIDE_GRAPH = 0.5, 0.1  # shares of a step's operations
_LIKE_TOKENS = 1.1  # steps are alike if their tokens are within about this ratio
_LARGER_BATCH = 1.2  # times the median
_KERNELS = [Component.SAMPLING, Component.ATTENTION, Component.GEMM, Component.EXPERTS, Component.OTHER_KERNELS]
_MOST_STEPS_LISTED = 200


class _Why(NamedTuple):
    cause: SlowCause
    rank: int | None = None
    component: str | None = None


class TokenGaps(NamedTuple):
    """From the end of one step that decodes to the end of the next: what a running request waits for a token."""

    step: Ints  # the later of the two
    length_ns: Floats
    prefill_ns: Floats  # of that


def token_gaps(study: Study, serving: ServingSteps) -> TokenGaps:
    gaps = []
    since_ns: float | None = None  # the time in prefills since the last decode, if requests may be running
    new_requests = 0  # in those prefills
    kinds = study.kind_of_step
    whole = np.any([steps.whole for steps in study.step_sets], 0)
    for step, (length_ns, requests) in enumerate(
        zip(serving.length_ns.tolist(), serving.requests.tolist(), strict=True)
    ):
        if study.job.steps.opens[step] or kinds[step] not in (PREFILL, DECODE, MIXED):
            since_ns = None
        if kinds[step] in (DECODE, MIXED):
            only_new_requests = 0 < requests <= new_requests
            if since_ns is not None and whole[step] and not only_new_requests:
                gaps.append((step, since_ns + length_ns, since_ns))
            since_ns, new_requests = 0.0, 0
        elif since_ns is not None:
            since_ns += length_ns
            new_requests += requests
    step_column, length_column, prefill_column = np.array(gaps).reshape(-1, 3).T
    return TokenGaps(step_column.astype(np.int64), length_column, prefill_column)


def find_slow_steps(study: Study, serving: ServingSteps, gaps: TokenGaps) -> list[SlowSteps]:
    """By cause, with the one that costs most first."""
    found = [*_behind_prefills(study, serving, gaps)]
    for steps in study.step_sets:
        found += _slow_of_kind(study, serving, steps)
    return sorted(found, key=lambda slow: -slow.excess_us)


def _behind_prefills(study: Study, serving: ServingSteps, gaps: TokenGaps) -> Iterator[SlowSteps]:
    """A mixed step is a prefill too: its running requests wait for the new ones' tokens."""
    decodes = next((steps for steps in study.step_sets if steps.kind == DECODE), None)
    if decodes is None:
        return
    usual_ns = median(decodes.lengths_ns)
    is_mixed = np.array([kind == MIXED for kind in study.kind_of_step])[gaps.step]
    held_ns = np.where(is_mixed, gaps.length_ns - usual_ns, gaps.prefill_ns)
    if (slow := held_ns > _LEAST_EXCESS_SHARE * usual_ns).any():
        lengths_ns = gaps.length_ns[slow]
        yield _result(study, DECODE, _Why(SlowCause.PREFILL), gaps.step[slow], lengths_ns, held_ns[slow], usual_ns)


def _slow_of_kind(study: Study, serving: ServingSteps, steps: StepSet) -> Iterator[SlowSteps]:
    whole = np.flatnonzero(steps.whole)
    if len(whole) < FEWEST_STEPS:
        return
    size_class = np.rint(np.log(np.maximum(serving.tokens[whole], 1)) / np.log(_LIKE_TOKENS)).astype(np.int64)
    alike = [whole[positions] for _, positions in groups(size_class) if len(positions) >= FEWEST_STEPS]
    in_graph = whole[serving.in_graphs[whole] >= _IN_GRAPH]
    comparisons = [(like, _quick_ones(serving.length_ns, like)) for like in alike]
    comparisons.append((whole, in_graph if len(in_graph) >= FEWEST_STEPS else whole))

    judged: set[int] = set()
    by_cause: dict[_Why, list[tuple[int, float]]] = defaultdict(list)  # each step, with the usual length
    for compared, usual_steps in comparisons:
        usual_ns = median(serving.length_ns[usual_steps])
        scatter_ns = median(np.abs(serving.length_ns[usual_steps] - usual_ns))
        limit_ns = usual_ns + max(_LEAST_EXCESS_SHARE * usual_ns, _LEAST_DEVIATIONS * scatter_ns)
        slow = [step for step in compared[serving.length_ns[compared] > limit_ns].tolist() if step not in judged]
        if slow:
            usual = _Usual(study, serving, usual_steps[serving.length_ns[usual_steps] <= limit_ns])
            judged.update(slow)
            for step in slow:
                by_cause[usual.why_slow(step, serving.length_ns[step] - usual_ns)].append((step, usual_ns))
    for why, found in by_cause.items():
        slow_steps, usual_lengths_ns = map(np.array, zip(*sorted(found), strict=True))
        lengths_ns = serving.length_ns[slow_steps]
        excess_ns = lengths_ns - usual_lengths_ns
        usual_of_longest_ns = float(usual_lengths_ns[lengths_ns.argmax()])
        yield _result(study, steps.kind or "", why, slow_steps, lengths_ns, excess_ns, usual_of_longest_ns)


def _quick_ones(length_ns: Floats, steps: Ints) -> Ints:
    """Those near the lower quartile, so that slow steps still stand out where they are the majority."""
    quartile_ns = np.quantile(length_ns[steps], 0.25)
    return steps[length_ns[steps] <= (1 + _LEAST_EXCESS_SHARE) * quartile_ns]


class _Usual:
    """The steps of one kind that are not slow, to set a slow one against."""

    def __init__(self, study: Study, serving: ServingSteps, steps: Ints) -> None:
        self._study, self._serving = study, serving
        self._in_graphs = median(serving.in_graphs[steps])
        self._tokens = median(serving.tokens[steps])
        self._times_ns = None if serving.times_ns is None else np.median(serving.times_ns[steps], 0)
        self._caused_waits = np.median(study.blame.caused_waits[:, steps], 1)

    def why_slow(self, step: int, excess_ns: float) -> _Why:
        serving = self._serving
        opens_run = self._study.job.steps.opens[step]
        left_graph = self._in_graphs >= _IN_GRAPH and serving.in_graphs[step] <= _OUTSIDE_GRAPH
        least_wait_ns = (_EXPLAINS_OUTSIDE_GRAPH if left_graph else _EXPLAINS) * excess_ns
        if not opens_run and (rank := self._late_rank(step, least_wait_ns)) is not None:
            return _Why(SlowCause.LATE_RANK, rank=rank)
        if left_graph:
            return _Why(SlowCause.OUTSIDE_GRAPH)
        if opens_run:
            return _Why(SlowCause.FIRST_STEP)
        is_larger = serving.tokens[step] >= _LARGER_BATCH * self._tokens > 0
        if serving.times_ns is None or self._times_ns is None:
            return _Why(SlowCause.LARGER_BATCH if is_larger else SlowCause.UNKNOWN)
        grown_ns = serving.times_ns[step] - self._times_ns
        if is_larger and grown_ns[[*_KERNELS, Component.ALL_REDUCE]].sum() >= _EXPLAINS * excess_ns:
            return _Why(SlowCause.LARGER_BATCH)
        most = Component(int(grown_ns.argmax()))
        if grown_ns[most] >= _EXPLAINS * excess_ns:
            return _Why(SlowCause.COMPONENT, component=most.name.lower())
        return _Why(SlowCause.UNKNOWN)

    def _late_rank(self, step: int, least_wait_ns: float) -> int | None:
        if not self._serving.compares_ranks:
            return None
        more_ns = np.maximum(self._study.blame.caused_waits[:, step] - self._caused_waits, 0)
        row = int(more_ns.argmax())
        # The waits that it causes are summed over the others in its group.
        others = max(self._serving.group_size[step] - 1, 1)
        is_late = more_ns[row] / others >= least_wait_ns and more_ns[row] >= _MOST_WAITS * more_ns.sum()
        return self._study.job.ranks[row] if is_late else None


def _result(
    study: Study, kind: str, why: _Why, steps: Ints, lengths_ns: Floats, excess_ns: Floats, usual_ns: float
) -> SlowSteps:
    return SlowSteps(
        step_kind=kind,
        cause=why.cause,
        rank=why.rank,
        component=why.component,
        count=len(steps),
        steps=tuple(study.job.steps.number[steps[:_MOST_STEPS_LISTED]].tolist()),
        usual_us=round(usual_ns) / 1000,
        longest_us=round(lengths_ns.max()) / 1000,
        excess_us=round(excess_ns.sum()) / 1000,
    )
