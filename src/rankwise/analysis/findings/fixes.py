"""The lines that apply rankwise's remedies."""

from rankwise.analysis.findings.suspect import Fix
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.results import Cause
from rankwise.records.trace_notes import SYNCHRONIZED_GC

_GC_EVERY = 100  # steps between the collections that the remedy runs
_OUR_SAVE = "rankwise.checkpoint."

PATCH = Fix("print(rankwise.kernels.patch(model))", "kernels")
LAYER_NORM = Fix("rankwise.kernels.layer_norm(x, weight, bias, eps)", "kernels")
ALL_REDUCE = Fix("rankwise.comms.all_reduce(output, bias, group)", "comms")
SHARDING_RULES = Fix("rankwise.parallel.sharding_rules()", "torch")
ON_A_GPU = {"kernels": "triton", "comms": "torch"}  # the extra to install there


def collects_together(job: Job) -> bool:
    return any(label.name == SYNCHRONIZED_GC for label in job.labels)


def fix_for(job: Job, cause: Cause, ranks: list[int]) -> Fix | None:
    """The remedy for a pause with this cause, unless the job uses it already."""
    if cause is Cause.GC and not collects_together(job):
        full_ns = int(
            job.pieces.longest[job.pieces_with_cost(Cost.GC)].max(initial=0)
        )  # it still comes, on all ranks at once
        return Fix(f"{SYNCHRONIZED_GC}(optimizer, every={_GC_EVERY})", "torch", cost_ns=full_ns / _GC_EVERY)
    if cause is Cause.CHECKPOINT and not any(label.name.startswith(_OUR_SAVE) for label in job.labels):
        alone = ", alone=True" if len(ranks) < job.world_size else ""  # or it would wait for ranks that never call it
        # How long the copy to the host takes, and whether the writer finds a free core, is in no trace.
        return Fix(f"{_OUR_SAVE}save(state, path, background=True{alone})", "checkpoint", upper_bound=True)
    return None
