"""Tells what each block is for, from where it was made and how long it lived.

| Made in | Lives until | Category |
|---|---|---|
| the forward pass | a backward pass | activations |
| the backward pass | after it, or autograd stores it | gradients |
| the optimiser | the next forward pass | optimiser's state |
| any | sooner than that | temporaries |
"""

import numpy as np

from rankwise.allocations.history import UNKNOWN_SITE, History, Phase, next_of
from rankwise.core.arrays import Ints, Mask
from rankwise.records.memory_notes import Category

CATEGORIES = tuple(Category)
CODES = {category: code for code, category in enumerate(CATEGORIES)}


def categorise(history: History) -> Ints:
    """By block, an index into `CATEGORIES`."""
    blocks, never = history.blocks, history.length
    phase, is_kept = history.of_sites("phase"), blocks.died == never
    is_backward = phase == Phase.BACKWARD
    category = np.full(len(phase), CODES[Category.TEMPORARIES], np.int8)

    def next_birth(chosen: Mask) -> Ints:
        return next_of(blocks.born[chosen & (blocks.born > 0)], blocks.born, never)

    next_backward = next_birth(is_backward)
    is_needed = (blocks.died > next_backward) | is_kept
    category[is_needed & ~is_backward & (phase != Phase.OPTIMIZER)] = CODES[Category.ACTIVATIONS]
    category[is_kept & (phase == Phase.NONE) & ~_in_unfinished_forward(history, phase)] = CODES[Category.OTHER]
    category[_outlasts_steps(history) & (phase != Phase.OPTIMIZER) & ~is_backward] = CODES[Category.OTHER]
    is_state = (phase == Phase.OPTIMIZER) & (
        is_kept | (blocks.died > next_birth(is_backward | (phase == Phase.FORWARD)))
    )
    category[is_state] = CODES[Category.OPTIMIZER_STATE]

    held = np.array([-1 if site.holds is None else CODES[site.holds] for site in history.sites], np.int8)[blocks.site]
    survives = survives_backward(history, phase)
    category[is_backward & (survives | _of_frees(history, "takes_gradients"))] = CODES[Category.GRADIENTS]
    # FSDP's sharded gradient is the output of its reduce-scatter.
    is_reduced = (held == CODES[Category.COMMUNICATION]) & survives & history.of_sites("takes_gradients").astype(bool)
    is_reduced &= ~np.array([site.operator.startswith("c10d::") for site in history.sites])[blocks.site]
    is_told = (held >= 0) & ~is_reduced
    category[is_told] = held[is_told]
    category[(blocks.site == UNKNOWN_SITE) & ((blocks.born == 0) | (len(history.sites) == 1))] = CODES[
        Category.UNATTRIBUTED
    ]
    return category


def survives_backward(history: History, phase: Ints) -> Mask:
    """By block: whether it was made in a backward pass and is still live after it."""
    blocks = history.blocks
    in_backward = (phase == Phase.BACKWARD) | (phase == Phase.RECOMPUTE)
    is_outside = (phase == Phase.FORWARD) | (phase == Phase.OPTIMIZER)
    next_outside = next_of(blocks.born[is_outside], blocks.born, history.length - 1)
    freed_in = np.array([site.phase for site in history.sites] + [Phase.BACKWARD], np.int8)[history.freed_at]
    return in_backward & ((blocks.died > next_outside) | ~np.isin(freed_in, (Phase.BACKWARD, Phase.RECOMPUTE)))


def _of_frees(history: History, flag: str) -> Mask:
    """By block: a flag of the site where it was freed."""
    return np.array([getattr(site, flag) for site in history.sites] + [False])[history.freed_at]


def _in_unfinished_forward(history: History, phase: Ints) -> Mask:
    """The blocks since the last forward pass began, if the history ends before its backward pass."""
    later = np.flatnonzero((phase >= Phase.BACKWARD) & (history.blocks.born > 0))
    rows = np.arange(len(phase))
    forward = np.flatnonzero((phase == Phase.FORWARD) & (rows > (later[-1] if len(later) else -1)))
    return rows >= (forward[0] if len(forward) else len(phase))


def _outlasts_steps(history: History) -> Mask:
    """The blocks that live through the whole step after their own, and the last steps' from the same sites."""
    blocks = history.blocks
    ends = np.append(history.step_starts, [history.length] * 2)
    outlasts = blocks.died > ends[np.searchsorted(history.step_starts, blocks.born) + 1]
    is_kept = blocks.died == history.length
    # Where the model keeps one table from its first step, the same site may go on to make activations.
    repeats = np.bincount(blocks.site[outlasts & is_kept], minlength=len(history.sites)) > 1
    return outlasts | (is_kept & repeats[blocks.site])
