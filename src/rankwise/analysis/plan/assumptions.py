"""Says what a plan's prediction takes for granted, and what lowers the confidence in it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.plan.gradients import shows_gradients
from rankwise.analysis.plan.links import Link
from rankwise.analysis.plan.model import Model, overlapped_purposes
from rankwise.analysis.plan.plans import Plan, microbatches_phrase
from rankwise.analysis.plan.schedules import SCHEDULE_NAMES, Pass, Schedule
from rankwise.analysis.plan.transfers import fit_links
from rankwise.analysis.results import Confidence, GroupPurpose
from rankwise.analysis.study import Study
from rankwise.core.text import count, duration, listing, percent, short_name

_MOST_MISFIT_FOR_HIGH, _MOST_MISFIT_FOR_MEDIUM = 0.03, 0.06
_MOST_GROWTH_FOR_HIGH = 8  # times the recorded replicas, without a benchmark

_NOTHING_TO_HIDE = (
    "The next operator needs each tensor-parallel collective's result, so none can be hidden without splitting that "
    "operator. `--group tensor --speedup inf` gives the most that doing so could win."
)


def assumptions_of(study: Study, plan: Plan, model: Model | None, *, has_benchmarks: bool) -> Iterator[str]:
    overlapped = overlapped_purposes(study, plan)
    if GroupPurpose.TENSOR in overlapped:
        yield _NOTHING_TO_HIDE
    if plan.rates:
        yield "A rate is the bus bandwidth that collectives reach, which is below the link's. Latency stays as it is."
    if has_benchmarks:
        yield (
            "Transfers take as long as in the benchmark, and a collective that it lacks reaches the bus bandwidth of "
            "one that it has. A group stays as recorded if it crosses hosts and the benchmark did not, or the reverse."
        )
    if model is None:
        return
    if plan.rates or not has_benchmarks:
        yield from _of_links(study, plan, model)
    if plan.data_parallel:
        yield from _of_replicas(study, model)
    if model.edits_passes(plan):
        yield from _of_passes(plan, model)
    if GroupPurpose.DATA in overlapped:
        yield "Gradients are reduced once ready, weights are gathered one unit ahead, and compute is no slower."
    if GroupPurpose.PIPELINE in overlapped:
        yield "Each recv is posted one pass before it is needed, and no pass waits for a send."


def _of_links(study: Study, plan: Plan, model: Model) -> Iterator[str]:
    """For each purpose, of the group that transfers longest."""
    if not (plan.rates or plan.data_parallel or plan.bucket_mb):
        yield "Transfers take as long as recorded."
        return
    links, collectives = fit_links(study, model.folded, lean=0), study.job.collectives
    busy_ns = np.bincount(collectives.group, collectives.transfer)
    busiest = {study.layout.purposes[group]: links[group] for group in sorted(links, key=busy_ns.__getitem__)}
    for purpose in (GroupPurpose.DATA, GroupPurpose.PIPELINE):
        if purpose in busiest:
            yield _of_a_link(purpose, busiest[purpose])


def _of_a_link(purpose: GroupPurpose, link: Link) -> str:
    latency = duration(link.latency_ns / 1000)
    if not (link.sized and link.ns_per_byte):
        return f"The recorded {purpose} transfers are taken to hold {latency} of latency each."
    source = "" if link.fitted_latency else ", which is a usual figure, since their sizes are too alike to show it"
    return (
        f"The recorded {purpose} transfers fit a bus bandwidth of {1 / link.ns_per_byte:.3g} GB/s and a latency of "
        f"{latency}{source}."
    )


def _of_replicas(study: Study, model: Model) -> Iterator[str]:
    mesh = model.folded.mesh
    yield (
        f"Each rank keeps its batch. New ranks vary as the {mesh.replicas} recorded ones did in "
        f"{count(len(model.folded.steps), 'steady step')}, and a smaller job keeps the lowest ranks."
    )
    yield f"A host holds {count(mesh.hosts.ranks_on_one, 'rank')}, and the network does not get more crowded."
    if model.shards_weights:
        yield "The weights are sharded over all the ranks, so the optimiser's work is too. Memory is not checked."


def _of_passes(plan: Plan, model: Model) -> Iterator[str]:
    shape = model.passes.shape
    recorded = microbatches_phrase(shape.microbatches)
    if shape.stages > 1:
        yield f"The job ran {SCHEDULE_NAMES[shape.schedule]} with {recorded} on {shape.stages} stages."
    elif plan.microbatches:
        yield f"The job ran {recorded} a step. {_when_reduced(model, plan)}"
    if plan.microbatches:
        yield "A micro-batch keeps its size, so the global batch changes with their number."
    if plan.schedule is Schedule.INTERLEAVED and shape.chunks == 1:
        yield "Each stage's layers are split into two equal chunks, and recvs are posted as PyTorch posts them."
    if plan.moves and (layers := model.layers):
        counts = listing([str(number) for number in layers.counts], len(layers.counts))
        yield f"The stages have {counts} layers, all alike, going by the calls of {short_name(layers.marker)}."
    if plan.bucket_mb:
        yield "A bucket closes once it has reached its cap, and compute is no slower for the transfers beside it."


def _when_reduced(model: Model, plan: Plan) -> str:
    """A reduction in a group of experts counts as work, and so comes with every pass."""
    passes = model.edited_passes(replace(plan, microbatches=2))
    first, last = (passes.segments[Pass(True, 0, microbatch)].reductions for microbatch in range(2))
    if not first and (last or passes.frames[0].epilogue.reductions):
        return "Gradients are reduced after the last one only, as with `no_sync`."
    return "A backward pass's collectives come after each, as recorded."


def plan_caveats(study: Study, plan: Plan, model: Model | None, *, has_benchmarks: bool) -> Iterator[Caveat]:
    if GroupPurpose.EXPERT in overlapped_purposes(study, plan):
        yield Caveat(Confidence.LOW, "The experts' collectives stay as recorded, so more may be hidden than this.")
    if model is None:
        return
    if (misfit := model.misfit(plan)) > _MOST_MISFIT_FOR_HIGH:
        at_most = Confidence.LOW if misfit > _MOST_MISFIT_FOR_MEDIUM else Confidence.MEDIUM
        yield Caveat(at_most, f"The plan's model of the unchanged job is off by {percent(misfit)}.")
    mesh = model.folded.mesh
    growth = (plan.data_parallel or 0) / mesh.replicas
    if growth > _MOST_GROWTH_FOR_HIGH and not has_benchmarks:
        text = f"The job would be {growth:.0f} times as large, and nothing measures the network at that size."
        yield Caveat(Confidence.MEDIUM, f"{text} Give a benchmark with --fabric.")
    if growth > 1 and not study.job.has_device:
        at_most = Confidence.LOW if mesh.hosts.ranks_on_one > 1 else Confidence.MEDIUM
        yield Caveat(at_most, "On a CPU, compute and gloo's threads share cores, and new ranks may find none free.")
    if plan.bucket_mb and not shows_gradients(model.edited_passes(plan)):
        text = "The traces do not give the gradients' sizes, so they are taken to be small. Use record_shapes=True."
        yield Caveat(Confidence.MEDIUM, text)
    if plan.moves and model.layers and not model.layers.by_attention:
        yield Caveat(Confidence.MEDIUM, "No backward kernel of attention marks the layers, so check their number.")
