"""Predicts a plan's step time, with a range.

The plan is made three times, with a fast, the likely and a slow reading of whatever the traces leave in doubt. The
range holds those three, widened for the noise between steps and for the programs' own error.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.plan.choosing import groups_named
from rankwise.analysis.plan.mesh import groups_in_plan
from rankwise.analysis.plan.model import Model, overlapped_purposes, overlaps_calls
from rankwise.analysis.plan.plans import Plan
from rankwise.analysis.plan.program import UnsupportedError
from rankwise.analysis.plan.transfers import Network, bear_on_any_group, transfers_on
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.results import Confidence, GroupPurpose
from rankwise.analysis.study import Study
from rankwise.bench.results import Measurement
from rankwise.core.arrays import Mask

# The range reaches this far for the noise, in standard errors of the difference between two runs. Few steps show less
# of it than there is, and runs differ by more than their steps do.
_STANDARD_ERRORS = 2.2
_WIDEST_FOR_HIGH, _WIDEST_FOR_MEDIUM = 0.12, 0.25  # half of the range, as a share of the step
_NOISE_OF_ONE_STEP = 0.03
_LEAST_MARGIN, _LEAST_MARGIN_ON_A_CPU = 0.01, 0.05  # a core's speed drifts from one run to the next
_DOUBT_IN_THE_CHANGE = 0.08
# Another schedule or split rearranges which waits hide which, and simulated reruns stray by this much more.
_DOUBT_IN_A_REARRANGEMENT = 0.025


class Estimate(NamedTuple):
    step_ns: float
    range_ns: tuple[float, float]


def range_caveats(estimate: Estimate) -> list[Caveat]:
    low_ns, high_ns = estimate.range_ns
    width = (high_ns - low_ns) / 2 / max(estimate.step_ns, 1)
    if width <= _WIDEST_FOR_HIGH:
        return []
    at_most = Confidence.MEDIUM if width <= _WIDEST_FOR_MEDIUM else Confidence.LOW
    return [Caveat(at_most, "The range is wide. More recorded steps, or a benchmark with --fabric, may narrow it.")]


class Planner:
    """Plans are made on top of `change`, which is a change to the replay alone."""

    def __init__(self, study: Study, change: Change = NO_CHANGE, benchmarks: list[Measurement] | None = None) -> None:
        self._study, self._change, self._benchmarks = study, change, benchmarks or []
        self._models: dict[bytes, Model] = {}

    def estimate(self, plan: Plan, step_ns: float) -> Estimate:
        """`step_ns` is the step with the planner's change alone."""
        if self._benchmarks and not bear_on_any_group(self._study, self._benchmarks, plan.data_parallel):
            raise UnsupportedError(
                "The benchmark has nothing for this job's groups: it must time an all-reduce or their own "
                "collectives, within a host or across hosts as they run. Run `rankwise bench --replay` on the traces."
            )
        overlapped = overlapped_purposes(self._study, plan)
        if overlapped and overlapped <= {GroupPurpose.EXPERT, GroupPurpose.OTHER}:
            raise UnsupportedError(
                "The traces do not show which work could run beside those collectives. `--group GROUP --speedup inf` "
                "gives the most that hiding them could win."
            )
        fast, likely, slow = (step_ns + self._added_ns(plan, lean) for lean in (-1, 0, 1))
        model = self.model_for(plan)
        misfit = model.misfit(plan) if model else self._study.replay_error
        if plan.schedule or plan.moves:
            misfit = math.hypot(misfit, _DOUBT_IN_A_REARRANGEMENT)
        low, high = min(fast, likely, slow), max(fast, likely, slow)
        low, high = low - _margin_ns(self._study, low, misfit), high + _margin_ns(self._study, high, misfit)
        return Estimate(likely, (max(low, 0), high))

    def likely_ns(self, plan: Plan, step_ns: float) -> float:
        return step_ns + self._added_ns(plan, lean=0)

    @property
    def has_benchmarks(self) -> bool:
        return bool(self._benchmarks)

    def model_for(self, plan: Plan) -> Model | None:
        """None if the plan needs no programs, since it changes only the transfers of tensor or expert groups."""
        network = self.network(plan)
        in_programs = groups_in_plan(self._study) & ~self._in_replay(network)
        changes_programs = in_programs[list(network.gb_per_s)].any() or (self._benchmarks and in_programs.any())
        changes_shape = replace(plan, rates=(), overlaps=()) != Plan()
        if not (changes_programs or changes_shape or overlaps_calls(self._study, plan)):
            return None
        change = self._replay_change(network, lean=0)
        key = np.asarray(change.saved).tobytes()
        if key not in self._models:
            self._models[key] = Model(self._study, change)
        return self._models[key]

    def network(self, plan: Plan) -> Network:
        chosen = ((np.flatnonzero(groups_named(self._study, rate.group)), rate.gb_per_s) for rate in plan.rates)
        return Network({group: rate for found, rate in chosen for group in found.tolist()}, self._benchmarks)

    def _in_replay(self, network: Network) -> Mask:
        """By group: its new transfers are made in the replay. One replica's programs stand for all the others, so
        that is also the way where a rate is given for only some of the groups of one purpose."""
        study, purposes = self._study, np.array(self._study.layout.purposes)
        has_rate = np.isin(np.arange(len(purposes)), list(network.gb_per_s))
        only_some = has_rate & np.isin(purposes, purposes[~has_rate])
        return only_some | (~groups_in_plan(study) & (has_rate | bool(self._benchmarks)))

    def _replay_change(self, network: Network, lean: int) -> Change:
        chosen = self._in_replay(network)
        return self._change + transfers_on(self._study, network, chosen, lean) if chosen.any() else self._change

    def _added_ns(self, plan: Plan, lean: int) -> float:
        study, network = self._study, self.network(plan)
        steady = study.main_steps.steady

        def replayed_ns(change: Change) -> float:
            return float(study.replay.step_lengths(change)[steady].mean())

        change = self._replay_change(network, lean)
        added_ns = replayed_ns(change) - replayed_ns(self._change)
        if model := self.model_for(plan):
            in_replay = self._in_replay(network)
            rates = {group: rate for group, rate in network.gb_per_s.items() if not in_replay[group]}
            by_programs = model.step_ns(plan, replace(network, gb_per_s=rates), lean) - model.replayed_ns
            if not (plan.data_parallel or plan.microbatches or plan.schedule or plan.moves):
                # While a device waits, its host gets ahead. Programs cannot see it fall behind once the waits go.
                by_programs = max(by_programs, replayed_ns(change + self._free_collectives) - replayed_ns(change))
            added_ns += by_programs
        return added_ns

    @cached_property
    def _free_collectives(self) -> Change:
        job = self._study.job
        dropped = frozenset({Dependency.COLLECTIVE, Dependency.POINT_TO_POINT})
        return Change(job.transfers(groups_in_plan(self._study)[job.collectives.group]), dropped=dropped)


def _margin_ns(study: Study, predicted_ns: float, misfit: float) -> float:
    """How far a rerun may be from a prediction for reasons that every prediction shares."""
    steps, least = study.main_steps, _LEAST_MARGIN if study.job.has_device else _LEAST_MARGIN_ON_A_CPU
    lengths = steps.all_lengths_ns[steps.steady]
    spread = lengths.std(ddof=1) / max(lengths.mean(), 1) if len(lengths) > 1 else _NOISE_OF_ONE_STEP
    noise = _STANDARD_ERRORS * spread * math.sqrt(2 / len(lengths))
    change = _DOUBT_IN_THE_CHANGE * min(abs(predicted_ns - steps.step_ns), predicted_ns / 2)
    return math.hypot(predicted_ns * noise, predicted_ns * misfit, predicted_ns * least, change)
