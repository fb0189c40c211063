"""Chooses the fixes to replay on each rank, and joins the ranks' outcomes into the job's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise.allocations.history import History
from rankwise.allocations.peak import phase_name, site_at
from rankwise.allocations.replay import Plan, Replay
from rankwise.allocations.results import Fix, LargestBatch
from rankwise.core.text import listing, size

_MOST_MODULES_TRIED = 6
_LEAST_SAVING = 0.01  # of the peak, for a fix that was not asked for
_PROBED_FACTOR, _LEAST_GROWTH = 16.0, 1.05  # so much larger a micro-batch must raise the peak by so much
_LARGEST_FACTOR, _HALVINGS = 4096.0, 18
# What expandable segments may still waste: they are mapped in pages of 20 MiB, and blocks are rounded up.
_PAGES_BYTES, _ROUNDING = 40 << 20, 1.005
# Where the allocator's overhead cannot be measured, or is a fault of its own, it is taken to be this.
_USUAL_OVERHEAD, _MOST_OVERHEAD = 1.03, 1.15

_ADVICE = {
    "checkpoint": "Call it through torch.utils.checkpoint.checkpoint(..., use_reentrant=False). It then runs twice.",
    "micro_batch": "A smaller micro-batch uses the device less well, and changes the batch unless it is accumulated.",
    "accumulation": "The batch stays the same. The gradients are then live during the forward pass too.",
    "shard_optimizer": "Use torch.distributed.optim.ZeroRedundancyOptimizer, or FSDP, which also shards the rest.",
    "linear_cross_entropy": "Replace the last layer and the loss with rankwise.kernels.linear_cross_entropy.",
    "expandable_segments": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "combined": "",
}


@dataclass(frozen=True)
class Question:
    """What the user asked to have replayed, and told about the job."""

    plan: Plan = field(default_factory=Plan)
    capacity_bytes: int | None = None
    micro_batch: int | None = None  # the recorded one's size


class Predictions(NamedTuple):
    """One rank's."""

    recorded_bytes: int  # the replay's peak with no change, which includes a request that failed
    outcomes: dict[Plan, tuple[int, str | None]]  # each with its peak, and the phase in which that falls
    modules: list[str]  # that could be checkpointed
    unmet: set[str]  # the fields and modules of the user's plan that have nothing to act on
    is_whole: bool
    reserved_bytes: int | None  # where expandable segments are off
    largest_factor: float | None


def predict(
    history: History, replay: Replay, question: Question, world_size: int, usable_bytes: int | None
) -> Predictions:
    modules = replay.modules()
    plans = [question.plan, *(Plan(checkpoint=(name,)) for name in modules[:_MOST_MODULES_TRIED])]
    if replay.has_activations and question.micro_batch != 1:
        plans.append(Plan(batch_scale=0.5))
        if replay.has_gradients:
            plans.append(Plan(batch_scale=0.5, accumulates=True))
    if replay.can_shard and world_size > 1:
        plans.append(Plan(optimizer_shards=world_size))
    if replay.has_loss:
        plans.append(Plan(fused_loss=True))
    outcomes = {}
    for plan in dict.fromkeys([Plan(), *plans]):
        peak_bytes, position = replay.run(plan)
        outcomes[plan] = (peak_bytes, phase_name(site_at(history, position)))
    recorded_bytes = outcomes.pop(Plan())[0]

    unmet = {name for name in question.plan.checkpoint if not replay.calls_of((name,))}
    possible = {
        "batch_scale": replay.has_activations,
        "optimizer_shards": replay.has_optimizer_state,
        "fused_loss": replay.has_loss,
    }
    unmet |= {name for name, is_possible in possible.items() if not is_possible}
    reserved_bytes = None if history.reserved is None else int(history.reserved.max())
    factor = None
    # If next to nothing that was seen grows with the batch, then what does was not seen.
    grown_bytes = replay.run(Plan(batch_scale=_PROBED_FACTOR)).peak_bytes if usable_bytes else recorded_bytes
    if usable_bytes and history.has_baseline and grown_bytes > _LEAST_GROWTH * recorded_bytes:
        overhead = (
            min(max(reserved_bytes / max(recorded_bytes, 1), _USUAL_OVERHEAD), _MOST_OVERHEAD)
            if reserved_bytes
            else _USUAL_OVERHEAD
        )
        factor = _largest_factor(replay, question.plan, usable_bytes / overhead)
    if history.failure and replay.has_failed and history.reserved is not None:
        reserved_bytes = int(history.reserved[history.failure.position]) + history.failure.requested_bytes
    return Predictions(
        recorded_bytes,
        outcomes,
        modules,
        unmet,
        replay.is_whole,
        None if history.is_expandable else reserved_bytes,
        factor,
    )


def _largest_factor(replay: Replay, plan: Plan, room_bytes: float) -> float:
    """0 if even the smallest micro-batch does not fit. The search halves the ratio between its bounds."""

    def fits(factor: float) -> bool:
        return replay.run(replace(plan, batch_scale=factor)).peak_bytes <= room_bytes

    low, high = 1 / _LARGEST_FACTOR, _LARGEST_FACTOR
    if not fits(low):
        return 0.0
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def job_fixes(ranks: Sequence[Predictions], question: Question) -> tuple[Fix, ...]:
    """The one that was asked for comes first, and then the best of each kind by what it saves."""
    before = max(rank.recorded_bytes for rank in ranks)
    is_partial = not all(rank.is_whole for rank in ranks)

    def fix(plan: Plan) -> Fix:
        outcomes = (rank.outcomes.get(plan, (rank.recorded_bytes, None)) for rank in ranks)
        peak_bytes, phase = max(outcomes, key=lambda outcome: outcome[0])
        kind, summary = _described(plan, question.micro_batch)
        return Fix(kind, summary, peak_bytes, before - peak_bytes, _ADVICE[kind], is_partial, phase)

    asked = [fix(question.plan)] if question.plan != Plan() else []
    plans = dict.fromkeys(plan for rank in ranks for plan in rank.outcomes if plan != question.plan)
    best: dict[str, Fix] = {}
    for found in sorted(map(fix, plans), key=lambda found: -found.saved_bytes):
        if found.saved_bytes >= _LEAST_SAVING * before > 0:
            best.setdefault(found.kind, found)
    return (*asked, *best.values(), *_expandable_segments(ranks, before))


def _expandable_segments(ranks: Sequence[Predictions], live_bytes: int) -> list[Fix]:
    """This one lowers what the allocator reserves, at best to the pages that the live blocks fill."""
    reserved_bytes = max(rank.reserved_bytes or 0 for rank in ranks)
    after = round(live_bytes * _ROUNDING) + _PAGES_BYTES
    if reserved_bytes - after < 5 * _LEAST_SAVING * reserved_bytes or not reserved_bytes:
        return []
    summary = f"Expandable segments, which lower the {size(reserved_bytes)} to reserve"
    return [Fix("expandable_segments", summary, after, reserved_bytes - after, _ADVICE["expandable_segments"], True)]


def _described(plan: Plan, micro_batch: int | None) -> tuple[str, str]:
    parts = {}
    if plan.checkpoint:
        parts["checkpoint"] = f"checkpoint {listing(plan.checkpoint)}"
    if plan.batch_scale != 1:
        batch = "half the micro-batch" if plan.batch_scale == 0.5 else f"{plan.batch_scale:g} times the micro-batch"
        batch += f" ({plan.batch_scale * micro_batch:g})" if micro_batch else ""
        parts["accumulation" if plan.accumulates else "micro_batch"] = batch + (
            ", accumulated" if plan.accumulates else ""
        )
    elif plan.accumulates:
        parts["accumulation"] = "accumulate gradients"
    if plan.optimizer_shards != 1:
        parts["shard_optimizer"] = f"shard the optimiser's state over {plan.optimizer_shards:,} ranks"
    if plan.fused_loss:
        parts["linear_cross_entropy"] = "use linear_cross_entropy"
    summary = listing(list(parts.values()))
    return next(iter(parts)) if len(parts) == 1 else "combined", summary[:1].upper() + summary[1:]


def largest_batch(ranks: Sequence[Predictions], question: Question) -> LargestBatch | None:
    factors = [rank.largest_factor for rank in ranks if rank.largest_factor is not None]
    if not factors:
        return None
    factor, is_partial = int(min(factors) * 100) / 100, not all(rank.is_whole for rank in ranks)
    number = None if question.micro_batch is None else int(min(factors) * question.micro_batch)
    changed = " with the changes asked for" if replace(question.plan, batch_scale=1.0) != Plan() else ""
    if not factor or number == 0:
        return LargestBatch(f"No micro-batch is small enough to fit{changed}.", factor, number, is_partial)
    amount = (
        f"{factor:g} times the recorded one"
        if number is None
        else f"{number:,}, against the recorded {question.micro_batch:,}"
    )
    bound = "at most" if is_partial else "about"
    return LargestBatch(f"The largest micro-batch that fits{changed} is {bound} {amount}.", factor, number, is_partial)
