"""Gives the programs another number of replicas.

The recorded replicas stay. A new one is a recorded one's habit, plus how some replica strayed from its own habit in
some step, plus a little noise of the same size, since a few steps do not show the tail. Of many new replicas only the
slowest are kept: the others never hold a step back.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.plan.program import Program
from rankwise.core.arrays import Floats, Ints

_LEAST_DRAWN_STEPS = 24  # the recorded steps are repeated up to this many, each time with new draws
_MOST_DRAWN, _MOST_KEPT = 16_384, 64
# By lean: the added noise, as a share of the recorded spread. It shrinks once there are more than a few samples.
_SMOOTHING = (0.0, 0.5, 1.4)
_FEW_SAMPLES = 16
_MAD_TO_DEVIATION = 1.4826  # for normal noise


class _Jitter(NamedTuple):
    """Each is by position first."""

    usual: Floats  # then by step
    habits: Floats  # then by replica
    strays: Floats  # then by step and replica together
    spread: Floats


class _Draws(NamedTuple):
    """By step and new replica."""

    replica: Ints
    stray: Ints
    noise: Floats


def with_replicas(programs: list[Program], count: int, lean: int) -> list[Program]:
    steps, recorded = programs[0].length.shape
    if count <= recorded:
        return [_rebuilt(program, _positions(program)[:, :, :count], np.s_[:, :count]) for program in programs]
    step = np.tile(np.arange(steps), -(-_LEAST_DRAWN_STEPS // steps))
    smoothing = _SMOOTHING[lean + 1] * min(_FEW_SAMPLES / (steps * recorded), 1) ** (1 / 3)
    draws = _slowest_draws(programs, len(step), count - recorded, smoothing)
    replica = np.hstack([np.tile(np.arange(recorded), (len(step), 1)), draws.replica])
    rebuilt = []
    for program in programs:
        positions = _positions(program)
        jitter = _jitter(positions)
        new = jitter.usual[:, step, None] + _deviations(jitter, draws)
        rebuilt.append(_rebuilt(program, np.concatenate([positions[:, step], new], 2), (step[:, None], replica)))
    return rebuilt


def _positions(program: Program) -> Floats:
    """The length, and then where each call is issued and needed."""
    return np.array([program.length, *(position for call in program.calls for position in (call.issued, call.needed))])


def _rebuilt(program: Program, positions: Floats, cells: tuple[Ints | slice, Ints | slice]) -> Program:
    """`cells` picks the recorded step and replica that each new one takes its other times from."""
    calls = tuple(
        call._replace(issued=issued, needed=needed, lead=call.lead[cells], transfer=call.transfer[cells])
        for call, issued, needed in zip(program.calls, positions[1::2], positions[2::2], strict=True)
    )
    return Program(positions[0], calls, program.update[cells])


def _jitter(positions: Floats) -> _Jitter:
    replicas = positions.shape[2]
    usual = np.median(positions, axis=2)
    apart = positions - usual[:, :, None]
    habits = np.median(apart, axis=1)
    # Deviations from the replicas' own median are smaller than those from the true one.
    strays = (apart - habits[:, None]).reshape(len(positions), -1) * np.sqrt(replicas / max(replicas - 1, 1))
    spread = _MAD_TO_DEVIATION * np.median(np.abs(strays), axis=1)
    return _Jitter(usual, habits, strays, spread)


def _deviations(jitter: _Jitter, draws: _Draws) -> Floats:
    return jitter.habits[:, draws.replica] + jitter.strays[:, draws.stray] + jitter.spread[:, None, None] * draws.noise


def _slowest_draws(programs: list[Program], steps: int, count: int, smoothing: float) -> _Draws:
    random = np.random.default_rng(0)
    recorded, shape = programs[0].length, (steps, min(count, _MOST_DRAWN))
    draws = _Draws(
        replica=random.integers(recorded.shape[1], size=shape),
        stray=random.integers(recorded.size, size=shape),
        noise=smoothing * random.standard_normal(shape),
    )
    lateness = np.sum([_deviations(_jitter(program.length[None]), draws)[0] for program in programs], axis=0)
    slowest = np.argsort(-lateness, axis=1)[:, :_MOST_KEPT]
    return _Draws(*(np.take_along_axis(column, slowest, 1) for column in draws))  # type: ignore[arg-type]


def with_update_scaled(program: Program, by: float) -> Program:
    """A sharded optimiser has less to update on each of more ranks."""
    begins = program.length - program.update

    def scaled(position: Floats) -> Floats:
        return position + (by - 1) * np.maximum(position - begins, 0)

    calls = tuple(call._replace(issued=scaled(call.issued), needed=scaled(call.needed)) for call in program.calls)
    return Program(scaled(program.length), calls, program.update * by)
