"""Makes a plan's edits to a job's programs, and times them.

The programs are timed before and after the edits, and the replay's step changes by that ratio. So what the programs
get wrong in both cases cancels.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rankwise.analysis.job.replay import Change
from rankwise.analysis.plan.choosing import groups_named
from rankwise.analysis.plan.cutting import cut_into_passes
from rankwise.analysis.plan.folding import Folded, fold
from rankwise.analysis.plan.gradients import with_buckets, with_data_overlapped
from rankwise.analysis.plan.layers import Layers, find_layers, with_layers_moved
from rankwise.analysis.plan.passes import Passes, joined, with_microbatches, with_schedule
from rankwise.analysis.plan.plans import Plan
from rankwise.analysis.plan.program import Program, UnsupportedError
from rankwise.analysis.plan.replicas import with_replicas, with_update_scaled
from rankwise.analysis.plan.schedules import Schedule
from rankwise.analysis.plan.timing import step_lengths_ns
from rankwise.analysis.plan.transfers import Network, fit_links, with_transfers
from rankwise.analysis.results import GroupPurpose
from rankwise.analysis.study import Study
from rankwise.core.collectives import Kind
from rankwise.core.text import percent

_MOST_MISFIT = 0.1  # between the unchanged programs' step and the replay's
_MOST_CALLS = 200_000  # in a step of all the stages together
# By lean: the share of the time after the backward pass that a sharded optimiser spends on its shard.
_SHARDED_ON_A_DEVICE, _SHARDED_ON_A_CPU = (1.0, 0.9, 0.5), (0.8, 0.3, 0.0)


class Model:
    """The job once a change is made in the replay, as programs. It keeps what several plans share."""

    def __init__(self, study: Study, change: Change, most_replicas: int | None = None) -> None:
        self.study = study
        self.folded: Folded = fold(study, change, most_replicas)
        self.replayed_ns = float(study.replay.step_lengths(change)[self.folded.steps].mean())

    @cached_property
    def passes(self) -> Passes:
        return cut_into_passes(self.folded)

    @cached_property
    def layers(self) -> Layers | None:
        return find_layers(self.study.job, self.folded, self.passes)

    def unchanged_ns(self, plan: Plan) -> float:
        """The programs' step before the plan, in the form that the plan edits."""
        step_ns = self._unchanged_passes_ns if self.edits_passes(plan) else self._unchanged_ns
        if (misfit := abs(step_ns / self.replayed_ns - 1)) > _MOST_MISFIT:
            raise UnsupportedError(
                f"The ranks' work and collectives explain the recorded step only to within {percent(misfit)}, which "
                "is too rough to plan with. Record 5 steady steps or more on every rank, with `rankwise record`."
            )
        return step_ns

    def misfit(self, plan: Plan) -> float:
        return abs(self.unchanged_ns(plan) / self.replayed_ns - 1)

    @cached_property
    def _unchanged_ns(self) -> float:
        return float(step_lengths_ns(self.folded.programs).mean())

    @cached_property
    def _unchanged_passes_ns(self) -> float:
        return float(step_lengths_ns(joined(self.passes)).mean())

    def edits_passes(self, plan: Plan) -> bool:
        rearranges = plan.bucket_mb or plan.microbatches or plan.schedule or plan.moves
        return bool(rearranges or overlaps_calls(self.study, plan) or self._interleaves)

    @cached_property
    def _interleaves(self) -> bool:
        """Its recvs then end long before they are needed, and only the schedule tells where that is."""
        try:
            return len(self.folded.programs) > 1 and self.passes.shape.chunks > 1
        except UnsupportedError:
            return False

    def step_ns(self, plan: Plan, network: Network, lean: int = 0) -> float:
        """The steady step under the plan."""
        unchanged_ns, mesh = self.unchanged_ns(plan), self.folded.mesh
        programs = joined(self.edited_passes(plan, lean)) if self.edits_passes(plan) else self.folded.programs
        replicas = plan.data_parallel or mesh.replicas
        if replicas != mesh.replicas:
            programs = self._resized(programs, replicas, lean)
        if plan.data_parallel or plan.bucket_mb or plan.moves or network.gb_per_s or network.benchmarks:
            links = fit_links(self.study, self.folded, lean)
            programs = with_transfers(programs, self.study, mesh, links, network, replicas)
        return self.replayed_ns * float(step_lengths_ns(programs).mean()) / unchanged_ns

    def edited_passes(self, plan: Plan, lean: int = 0) -> Passes:
        if (plan.schedule or plan.moves) and len(self.folded.programs) == 1:
            raise UnsupportedError(
                "The traces show no pipeline, so there is no schedule to change and no stage to move layers to. "
                "Record the job with at least two stages."
            )
        passes, overlapped = self.passes, overlapped_purposes(self.study, plan)
        layers = self.layers if plan.moves or plan.schedule is Schedule.INTERLEAVED else None
        if plan.moves:
            if layers is None:
                raise UnsupportedError(
                    "The traces show no layers: no kernel or operator repeats on all the stages. Record a split in "
                    "which the stages have several layers of one kind."
                )
            passes, layers = with_layers_moved(passes, layers, plan.moves)
        if plan.microbatches:
            calls = sum(len(program.calls) for program in self.folded.programs)
            if calls * plan.microbatches > _MOST_CALLS * passes.shape.microbatches:
                raise UnsupportedError(
                    f"That makes over {_MOST_CALLS:,} collectives a step. Ask for fewer micro-batches."
                )
            passes = with_microbatches(passes, plan.microbatches)
        if plan.schedule:
            passes = with_schedule(passes, plan.schedule, layers and layers.shares)
        if GroupPurpose.DATA in overlapped:
            passes = with_data_overlapped(passes)
        if plan.bucket_mb:
            passes = with_buckets(passes, plan.bucket_mb, lean)
        return replace(passes, overlaps_exchanges=GroupPurpose.PIPELINE in overlapped)

    @cached_property
    def shards_weights(self) -> bool:
        """Over all the replicas, so that more of them each have less."""
        return any(
            call.message.kind is Kind.REDUCE_SCATTER and call.message.group_size == self.folded.mesh.replicas
            for call in self.folded.programs[0].calls
        )

    def _resized(self, programs: list[Program], replicas: int, lean: int) -> list[Program]:
        recorded = self.folded.mesh.replicas
        if GroupPurpose.EXPERT in self.study.layout.purposes:
            raise UnsupportedError(
                "This job routes tokens to experts on other ranks, and the traces do not say where the experts of a "
                "job of another size would be. Record it at that size."
            )
        if recorded == 1 or not any(call.joins_replicas for call in programs[0].calls):
            raise UnsupportedError(
                "This job has one replica, so the traces show no exchange of gradients to scale. Record it with at "
                "least two data-parallel ranks."
            )
        if self.shards_weights:
            share = (_SHARDED_ON_A_DEVICE if self.study.job.has_device else _SHARDED_ON_A_CPU)[lean + 1]
            programs = [with_update_scaled(program, 1 + share * (recorded / replicas - 1)) for program in programs]
        return with_replicas(programs, replicas, lean)


def overlaps_calls(study: Study, plan: Plan) -> bool:
    """Whether it overlaps a group whose collectives the programs can hide."""
    return bool(overlapped_purposes(study, plan) & {GroupPurpose.DATA, GroupPurpose.PIPELINE})


def overlapped_purposes(study: Study, plan: Plan) -> set[GroupPurpose]:
    chosen = (np.flatnonzero(groups_named(study, group)).tolist() for group in plan.overlaps)
    return {study.layout.purposes[group] for found in chosen for group in found}
