"""Runs a simulated job, and times it with and without its faults."""

from dataclasses import replace
from statistics import fmean

from tests.simulator.machine import Machine, solve
from tests.simulator.ranks import ServingRank, TrainingRank

_MOVE_WORK = ("stage", "lengths", "experts")


def simulate(job):
    """Each rank's tasks, with their times."""
    meetings, loop = {}, ServingRank if job.serves else TrainingRank
    ranks = [loop(job, rank, Machine(meetings)) for rank in range(job.world_size)]
    for rank in ranks:
        for step in range(job.steps + 1):
            rank.run_step(step)
    solve([rank.machine for rank in ranks])
    return [rank.machine.tasks for rank in ranks]


def step_lengths_us(job):
    """By step, from 1: how long after the step before it the last rank ends it."""
    ends = [0.0] * (job.steps + 1)
    for tasks in simulate(replace(job, start_skew_us=0)):
        for task in tasks:
            ends[task.step] = max(ends[task.step], task.end)
    return {step: ends[step] - ends[step - 1] for step in range(1, job.steps + 1)}


def step_us(job, steps=None):
    lengths = step_lengths_us(job)
    return fmean(lengths[step] for step in steps or lengths)


def mended(job, *faults):
    """The job with these faults fixed. Work that was dealt out unevenly is still there, dealt out evenly."""
    kept = [each for each in job.faults if each not in faults]
    return replace(job, faults=(*kept, *(replace(each, evened=True) for each in faults if each.kind in _MOVE_WORK)))


def true_gain_us(job, *faults, steps=None):
    """By running the job again, with the same noise, without the faults."""
    return step_us(job, steps) - step_us(mended(job, *faults), steps)
