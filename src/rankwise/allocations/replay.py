"""Replays a history with its blocks resized, dropped or moved in time, and finds the peak that results.

Each fix is an edit of the blocks. What a fix adds for only a moment, such as a recomputation's scratch space, is a
spike at one position.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.allocations.categories import CODES, survives_backward
from rankwise.allocations.history import (
    MOST_REPLAYED_BLOCKS,
    Blocks,
    History,
    ModuleCall,
    Phase,
    curve,
    last_highest,
    next_of,
)
from rankwise.core.arrays import Floats, Ints, Mask
from rankwise.records.memory_notes import Category

_PRODUCTS = ("aten::linear", "aten::mm", "aten::addmm", "aten::matmul")
_CASTS = ("aten::linear", "aten::to", "aten::_to_copy", "aten::matmul")
_SAME_SIZE = 0.05  # a model may drop each sequence's last logits
_SMALL = 1 / 512  # of the logits, as the labels and the losses are
_MOST_SEARCHED = 64  # blocks, on each side of a loss


@dataclass(frozen=True)
class Plan:
    """The changes to replay together."""

    checkpoint: tuple[str, ...] = ()  # modules, by class or by instance
    batch_scale: float = 1.0
    accumulates: bool = False  # the gradients of earlier micro-batches are live throughout
    optimizer_shards: int = 1
    fused_loss: bool = False


class Outcome(NamedTuple):
    peak_bytes: int
    position: int  # in the whole history


class _Loss(NamedTuple):
    """One cross-entropy with its linear layer, as rows of blocks."""

    logits: list[int]  # and their copies and gradients
    layer_gradients: list[int]  # those of its input and its weight
    is_upcast: bool


class _Edited(NamedTuple):
    size: Floats
    born: Ints
    died: Ints
    added: Floats  # by position


class Replay:
    def __init__(self, history: History, category: Ints) -> None:
        blocks, phase = history.blocks, history.of_sites("phase")
        survives = survives_backward(history, phase)
        # A failed request ends the replay: what follows is only the exception's unwinding.
        self.has_failed = history.failure is not None and not has_gone_on(history)
        self._offset = int(blocks.born[-MOST_REPLAYED_BLOCKS]) if len(blocks.born) > MOST_REPLAYED_BLOCKS else 0
        end = history.failure.position + 1 if history.failure and self.has_failed else history.length
        self._offset = min(self._offset, end - 1)
        self._length = end - self._offset
        rows = np.flatnonzero((blocks.died > self._offset) & (blocks.born < end))
        born, died = (np.clip(column[rows] - self._offset, 0, self._length) for column in (blocks.born, blocks.died))
        self._blocks = Blocks(blocks.size[rows], born, died, blocks.site[rows])
        self._history, self._category, self._phase, self._survives = (
            history,
            category[rows],
            phase[rows],
            survives[rows],
        )
        self._unseen = 0 if history.unseen is None else history.unseen[self._offset : end]
        self._backward_births = born[(self._phase == Phase.BACKWARD) & (born > 0)]
        self._is_saved = self._is(Category.ACTIVATIONS) & (self._phase == Phase.FORWARD)

    def _is(self, *categories: Category) -> Mask:
        return np.isin(self._category, [CODES[category] for category in categories])

    def _where(self, test: list[bool]) -> Mask:
        """From a flag for each site to one for each block."""
        return np.array(test)[self._blocks.site]

    def run(self, plan: Plan) -> Outcome:
        blocks = self._blocks
        size = blocks.size.astype(np.float64)
        size[self._scales_with_batch] *= plan.batch_scale
        size[self._is_shardable] /= plan.optimizer_shards
        edited = _Edited(size, blocks.born.copy(), blocks.died.copy(), np.zeros(self._length))
        if plan.fused_loss:
            self._fuse_losses(edited)
        if plan.accumulates:
            self._accumulate(edited)
        if plan.checkpoint:
            self._checkpoint(edited, self.calls_of(plan.checkpoint))
        live = curve(edited.size, edited.born, edited.died, self._length) + edited.added + self._unseen
        live[-1] += self._failed_bytes(plan)
        position = self._start + last_highest(live[self._start :])
        return Outcome(round(live[position]), position + self._offset)

    def _failed_bytes(self, plan: Plan) -> float:
        failure = self._history.failure
        if not failure or not self.has_failed or (plan.fused_loss and failure.site.in_loss):
            return 0.0
        if failure.site.phase is Phase.OPTIMIZER:
            return failure.requested_bytes / plan.optimizer_shards
        return failure.requested_bytes * (1.0 if failure.site.holds else plan.batch_scale)

    @cached_property
    def _start(self) -> int:
        """Nothing is known of the blocks from before the history, so the replay is read once they have gone."""
        blocks = self._blocks
        is_unknown = (blocks.born == 0) & (blocks.died < self._length) & self._is(Category.UNATTRIBUTED, Category.OTHER)
        steps = self._history.step_starts - self._offset
        latest = steps[-2] if len(steps) > 1 else self._length // 2
        return int(max(min(blocks.died[is_unknown].max(initial=0), latest), 0))

    @cached_property
    def _scales_with_batch(self) -> Mask:
        blocks, sites = self._blocks, self._history.sites
        weights = np.unique(blocks.size[self._is(Category.PARAMETERS, Category.GRADIENTS)])
        # Autocast's copy of a weight is half its size, and is made by the operator that uses it.
        is_cast = self._where([site.operator in _CASTS for site in sites]) & np.isin(blocks.size * 2, weights)
        is_cast &= np.append((blocks.site[1:] == blocks.site[:-1]), False) & (self._phase == Phase.FORWARD)
        scales = self._is(Category.ACTIVATIONS, Category.TEMPORARIES) & (self._phase != Phase.OPTIMIZER) & ~is_cast
        if not any(site.takes_gradients for site in sites):  # then only its size tells a weight's gradient
            scales &= ~((self._phase == Phase.BACKWARD) & np.isin(blocks.size, weights))
        if any(site.in_pipeline for site in sites):
            # What stages send each other: buffers that are in no module, and the gradients of a stage's input.
            is_buffer = self._where([not site.modules and not site.is_sharded for site in sites])
            scales |= self._is(Category.COMMUNICATION) & is_buffer
        return scales

    @cached_property
    def _is_shardable(self) -> Mask:
        """An optimiser that works on all its tensors at once also needs less scratch space."""
        at_once = self._where(["_foreach" in site.operator for site in self._history.sites])
        return self._is(Category.OPTIMIZER_STATE) | (at_once & (self._phase == Phase.OPTIMIZER))

    @property
    def can_shard(self) -> bool:
        is_apt = not any(site.is_sharded or site.in_pipeline for site in self._history.sites)
        return is_apt and self.has_optimizer_state

    @property
    def has_optimizer_state(self) -> bool:
        return bool(self._is(Category.OPTIMIZER_STATE).any())

    @property
    def has_activations(self) -> bool:
        return bool((self._is(Category.ACTIVATIONS, Category.TEMPORARIES) & (self._blocks.born > 0)).any())

    @property
    def has_gradients(self) -> bool:
        return bool(self._is(Category.GRADIENTS).any())

    @property
    def has_loss(self) -> bool:
        return bool(self._losses)

    @property
    def is_whole(self) -> bool:
        """Whether the history has a whole step. If not, the step's real peak may be higher than any in it."""
        return not self.has_failed or self._history.step_count > 0

    def _accumulate(self, edited: _Edited) -> None:
        """Each gradient is already there, and the new one lives only until it is added to it."""
        stored = self._is(Category.GRADIENTS) & (self._survives | (edited.born == 0))
        live = curve(edited.size[stored], edited.born[stored], edited.died[stored], self._length)
        edited.added[:] += live.max() - live
        is_new = stored & (edited.born > 0)
        np.add.at(edited.added, edited.born[is_new], edited.size[is_new])

    # Activation checkpointing

    @cached_property
    def _calls(self) -> list[ModuleCall]:
        calls = [
            call._replace(first=call.first - self._offset, last=min(call.last - self._offset, self._length - 1))
            for call in self._history.calls
            if 0 < call.first - self._offset < self._length
        ]
        return sorted(calls, key=lambda call: (call.first, -call.last))

    def calls_of(self, names: tuple[str, ...]) -> list[ModuleCall]:
        """The outermost that match. FSDP puts its own name before a class's."""
        wanted = {spelling.lower() for name in names for spelling in (name, f"FSDP{name}")}
        chosen: list[ModuleCall] = []
        for call in self._calls:
            is_outermost = not chosen or call.first > chosen[-1].last
            if is_outermost and not wanted.isdisjoint((call.name.lower(), call.instance.lower())):
                chosen.append(call)
        return chosen

    def modules(self) -> list[str]:
        """Those that keep activations, with the most first."""
        kept = np.append(0, np.cumsum(np.where(self._is_saved, self._blocks.size, 0)))
        firsts = np.searchsorted(self._blocks.born, [call.first for call in self._calls])
        ends = np.searchsorted(self._blocks.born, [call.last for call in self._calls], "right")
        totals: Counter[str] = Counter()
        for call, size in zip(self._calls, (kept[ends] - kept[firsts]).tolist(), strict=True):
            totals[call.name] += size
        return [name for name, size in totals.most_common() if size]

    def _checkpoint(self, edited: _Edited, calls: list[ModuleCall]) -> None:
        """A call keeps only its output. The rest is made again just before the backward pass first needs some."""
        blocks = self._blocks
        is_work = self._is(Category.ACTIVATIONS, Category.TEMPORARIES)
        work = curve(edited.size[is_work], blocks.born[is_work], blocks.died[is_work], self._length)
        is_birth = np.bincount(blocks.born, minlength=self._length + 1) > 0
        frees = np.flatnonzero(~is_birth)
        moved, previous_output = [], -1
        for call in calls:
            first, end = np.searchsorted(blocks.born, (call.first, call.last + 1))
            rows = first + np.flatnonzero(is_work[first:end] & (blocks.died[first:end] > call.last))
            if not len(rows) or call.last == self._length - 1:
                continue
            output = self._output(rows)
            dropped = rows[(rows != output) & self._is_saved[rows]]
            if not len(dropped):
                continue
            edited.died[dropped] = call.last + 1
            again = dropped[blocks.died[dropped] < self._length]
            if len(again):
                # The node that frees the first of them has by then allocated its results.
                needed = int(frees[max(np.searchsorted(frees, blocks.died[again].min()) - 1, 0)])
                needed = max(needed, call.last + 1)
                moved.append((again, needed))
                scratch = work[call.first : call.last + 1].max() - work[call.first - 1] - edited.size[again].sum()
                edited.added[needed] += max(scratch - edited.size[output], 0)
                if previous_output >= 0 and call.first <= blocks.died[previous_output]:  # it is this call's input
                    edited.died[previous_output] = max(edited.died[previous_output], blocks.died[again].max())
            previous_output = output
        if moved:
            rows = np.concatenate([again for again, _ in moved])
            born = np.repeat([needed for _, needed in moved], [len(again) for again, _ in moved])
            edited.added[:] += curve(edited.size[rows], born, np.maximum(blocks.died[rows], born), self._length)

    def _output(self, survivors: Ints) -> int:
        """The largest of what the call's last operator made."""
        sites = self._blocks.site[survivors]
        others = np.flatnonzero(sites != sites[-1])
        last = survivors[others[-1] + 1 if len(others) else 0 :][::-1]
        return int(last[self._blocks.size[last].argmax()])

    # linear_cross_entropy

    @cached_property
    def _losses(self) -> list[_Loss]:
        blocks, sites = self._blocks, self._history.sites
        in_loss = self._where([site.in_loss for site in sites]) & (self._phase <= Phase.FORWARD) & (blocks.born > 0)
        rows = np.flatnonzero(in_loss)
        rows = rows[blocks.size[rows] >= blocks.size[rows].max(initial=0) / 4]
        anchors = [(row, int(blocks.size[row])) for row in rows[np.diff(rows, prepend=-9) > 1].tolist()]
        failure = self._history.failure
        if failure and self.has_failed and failure.site.in_loss:
            anchors.append((len(blocks.size) - 1, failure.requested_bytes))
        return [loss for row, size in anchors if (loss := self._loss_at(row, size))]

    def _loss_at(self, anchor: int, logits_bytes: int) -> _Loss | None:
        """Tensors as large as the logits lie side by side: back to the layer, and at the backward pass's start."""
        size, site, sites = self._blocks.size, self._blocks.site, self._history.sites

        def is_like(row: int) -> bool:
            return any(abs(size[row] / (logits_bytes * factor) - 1) < _SAME_SIZE for factor in (0.5, 1, 2))

        logits = []
        for row in range(anchor, max(anchor - _MOST_SEARCHED, -1), -1):
            if is_like(row):
                logits.append(row)
                if sites[site[row]].operator in _PRODUCTS:
                    break
        else:
            return None
        is_upcast = size[logits[-1]] < 0.75 * logits_bytes
        backward = next_of(self._backward_births, self._blocks.born[anchor : anchor + 1], self._length)[0]
        first = int(np.searchsorted(self._blocks.born, backward))
        gradients: list[int] = []
        for row in range(first, min(first + _MOST_SEARCHED, len(size))):
            if size[row] < _SMALL * logits_bytes or sites[site[row]].holds:
                continue
            if is_like(row) and not gradients and sites[site[row]].operator not in _PRODUCTS:
                logits.append(row)
            elif len(gradients) < 2:
                gradients.append(row)
        return _Loss(logits, gradients, bool(is_upcast))

    def _fuse_losses(self, edited: _Edited) -> None:
        """`linear_cross_entropy` makes both gradients in the forward pass, from a chunk of the logits at a time."""
        for loss in self._losses:
            made = min(loss.logits)
            position, logits_bytes = edited.born[made], edited.size[made]
            edited.size[loss.logits] = 0
            weight_bytes = min(
                (edited.size[row] for row in loss.layer_gradients if not self._scales_with_batch[row]),
                default=logits_bytes / 4,
            )
            # In half precision, the weight's gradient is summed in single precision.
            edited.added[position] += min(weight_bytes, logits_bytes / 4) + (2 * weight_bytes if loss.is_upcast else 0)
            if loss.layer_gradients:
                scaled_at = edited.born[loss.layer_gradients[-1]]
                edited.added[position : scaled_at + 1] += edited.size[loss.layer_gradients].sum()


def has_gone_on(history: History) -> bool:
    """Whether the job caught its failed request, and went on to take another step or a backward pass."""
    assert history.failure
    later = history.blocks.site[history.blocks.born > history.failure.position]
    phases = {history.sites[site].phase for site in np.unique(later).tolist()}
    return bool(phases - {Phase.NONE}) or (history.step_starts > history.failure.position).sum() > 1
