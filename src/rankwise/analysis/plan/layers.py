"""Counts each stage's layers by the kernels that repeat in a pass, and moves layers between stages."""

import re
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.plan.folding import Folded
from rankwise.analysis.plan.passes import Passes
from rankwise.analysis.plan.program import UnsupportedError
from rankwise.analysis.plan.schedules import Pass
from rankwise.analysis.plan.segments import Segment
from rankwise.analysis.rank.labels import Cost
from rankwise.core.arrays import Floats, sum_by
from rankwise.core.text import count
from rankwise.traces.stacks import computes_gradients

_ATTENTION = re.compile(r"attention|attn|flash|fmha|sdpa", re.IGNORECASE)
_LEAST_MARKER_SHARE = 0.001  # of every stage's compute, for a kernel to count layers by
_LEAST_LAYER_SHARE = 0.6  # of the compute, on the stage where layers have the most of it
_ONLY_LAYERS_SHARE = 0.99  # above this, a stage without its layers would have nothing to do


class Move(NamedTuple):
    source: int
    target: int
    layers: int

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{self.layers}"


class Layers(NamedTuple):
    counts: list[int]  # by stage
    shares: list[float]  # of the stage's passes
    marker: str  # the kernel or operator that was counted
    by_attention: bool


def find_layers(job: Job, folded: Folded, passes: Passes) -> Layers | None:
    """A layer runs attention's backward once or, failing that, the rarest kernel that repeats on all stages."""
    calls, time = _in_one_microbatch(job, folded, passes.shape.microbatches)
    is_whole = np.isclose(calls, np.rint(calls)) & (calls > 0)
    matters = time > _LEAST_MARKER_SHARE * time.sum(1, keepdims=True)
    candidates = np.flatnonzero((is_whole & matters).all(0)).tolist()
    attention = [label for label in candidates if _ATTENTION.search(job.labels[label].name)]
    repeated = [label for label in candidates if calls[:, label].max() > 1]
    # Checkpointing runs a forward kernel twice, and perhaps only on some stages. A backward one always runs once.
    backward = [label for label in candidates if computes_gradients(job.labels[label].name)]
    surest = [label for label in attention if label in backward]
    markers = surest or [*attention, *(label for label in repeated if label in backward)] or repeated
    for marker in sorted(markers, key=lambda label: (calls[:, label].sum(), -time[:, label].sum())):
        counts = np.rint(calls[:, marker, None])
        in_a_layer = np.rint(calls / counts).min(0)
        # A kernel that the head runs too has another mean time there, so the other stages' time stands in.
        per_call = time / np.maximum(calls, 1e-9)
        per_call = np.where(np.isclose(calls, in_a_layer * counts), per_call, per_call.min(0))
        outside_layers = np.maximum(time - per_call * in_a_layer * counts, 0).sum(1)
        if (outside_layers / time.sum(1)).min() <= 1 - _LEAST_LAYER_SHARE:
            # What is not compute, such as a tensor-parallel collective, is taken to belong to the layers.
            shares = np.maximum(1 - outside_layers / passes.lengths, _LEAST_MARKER_SHARE)
            return Layers(counts[:, 0].astype(int).tolist(), shares.tolist(), job.labels[marker].name, bool(surest))
    return None


def _in_one_microbatch(job: Job, folded: Folded, microbatches: int) -> tuple[Floats, Floats]:
    """By stage and label: the calls and the time of the first replica's compute, up to the end of the backward pass."""
    rows = folded.mesh.rows[:, 0]
    stage_of_row = np.full(len(job.ranks) + 1, -1)
    stage_of_row[rows] = range(len(rows))
    is_wanted = (stage_of_row[job.node_row] >= 0) & np.isin(job.nodes.step, folded.steps)
    pieces = np.flatnonzero(is_wanted[job.pieces.node] & job.pieces_with_cost(Cost.COMPUTE))
    node = job.pieces.node[pieces]
    pieces = pieces[job.piece_start(pieces) < job.steps.backward_ends[job.node_row[node], job.nodes.step[node]]]
    cell = stage_of_row[job.node_row[job.pieces.node[pieces]]] * len(job.labels) + job.pieces.label[pieces]

    def per_microbatch(values: Floats) -> Floats:
        totals = sum_by(cell, values, len(rows) * len(job.labels)).reshape(len(rows), -1)
        return totals / (len(folded.steps) * microbatches)

    return per_microbatch(job.pieces.calls[pieces].astype(float)), per_microbatch(job.pieces.time[pieces].astype(float))


def with_layers_moved(passes: Passes, layers: Layers, moves: tuple[Move, ...]) -> tuple[Passes, Layers]:
    """A stage that takes on layers runs them as fast as its own."""
    stages, counts = passes.shape.stages, list(layers.counts)
    for move in moves:
        if max(move.source, move.target) >= stages:
            raise UnsupportedError(
                f"There is no stage {max(move[:2])} to move layers between. Choose from 0 to {stages - 1}."
            )
        counts[move.source] -= move.layers
        counts[move.target] += move.layers
    for stage, (before, after) in enumerate(zip(layers.counts, counts, strict=True)):
        if after < 0 or (after == 0 and layers.shares[stage] > _ONLY_LAYERS_SHARE):
            raise UnsupportedError(f"Stage {stage} has {count(before, 'layer')}, which leaves it none. Move fewer.")
    weights_by = np.array(counts) / layers.counts
    time_by = 1 + (weights_by - 1) * layers.shares

    def scaled(work: Pass, segment: Segment) -> Segment:
        """A stage's chunks gain or lose as many layers each, whatever else they hold."""
        stage = work.place % stages
        in_chunks = [
            passes.mean_lengths[work.is_backward, place] for place in range(stage, passes.shape.places, stages)
        ]
        added = (time_by[stage] - 1) * fmean(in_chunks)
        return segment.scaled(max(1 + added / passes.mean_lengths[work[:2]], 0), weights_by[stage])

    segments = {work: scaled(work, segment) for work, segment in passes.segments.items()}
    frames = tuple(
        replace(frame, epilogue=frame.epilogue.scaled(times, weights), update=frame.update * times)
        for frame, times, weights in zip(passes.frames, time_by, weights_by, strict=True)
    )
    shares = (layers.shares * weights_by / time_by).tolist()
    return replace(passes, segments=segments, frames=frames), layers._replace(counts=counts, shares=shares)
