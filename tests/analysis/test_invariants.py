"""Random jobs, sound and faulty, whole and damaged, are held to what must be true of every result."""

import tempfile
from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

import rankwise
from tests.invariants import check_all
from tests.simulator import Fault, Job, Noise, Style, simulate, write_traces

_LAYOUTS = (
    Job(dp=3),
    Job(dp=4, fsdp=True, shards=2),
    Job(dp=2, tp=2),
    Job(dp=3, experts=True),
    Job(dp=2, pp=2, microbatches=2),
    Job(dp=1, tp=2, serves=True, kernel_us=80, activation_bytes=100_000),
)


@st.composite
def jobs(draw):
    job, steps = draw(st.sampled_from(_LAYOUTS)), draw(st.integers(1, 5))
    some_steps = st.sets(st.integers(1, steps), max_size=2).map(tuple)
    ranks = st.sets(st.integers(0, job.world_size - 1), min_size=1).map(sorted).map(tuple)
    when = st.none() | some_steps
    pauses = st.sampled_from(["data_loading", "gc", "checkpoint", "compile", "allocator", "host"])
    faults = st.one_of(
        st.builds(Fault, pauses, st.floats(100, 500_000), ranks, steps=when),
        st.builds(Fault, st.sampled_from(["compute", "link", "experts"]), st.floats(0.01, 20), ranks, steps=when),
        st.builds(Fault, st.just("lengths"), st.floats(0.01, 1)),
    )
    return replace(
        job,
        layers=2,
        steps=steps,
        prefill_steps=draw(some_steps),
        evaluation_steps=draw(some_steps),
        hidden_barrier=draw(st.sampled_from(["", "", "host", "device"])) if job.pp == 1 else "",
        syncs=draw(st.sampled_from(["step", "never", "layer"])),
        start_skew_us=draw(st.sampled_from([0, 50_000])),
        noise=draw(st.sampled_from([Noise(), Noise(0.1, 0.03, 0.004, 0.05, 0.4, 0.2, 0.02)])),
        faults=tuple(draw(st.lists(faults, max_size=2))),
        seed=draw(st.integers(0, 1000)),
    )


_STYLES = st.builds(
    Style,
    metadata=st.sampled_from(["seq", "groups", "none"]),
    host_names=st.booleans(),
    device_only=st.sampled_from([False, False, True]),
    marks_steps=st.sampled_from([True, True, True, False]),
    clock_skew_us=st.sampled_from([0, 20_000]),
    dropped=st.sampled_from([0, 0, 2]),
    missing=st.sampled_from([(), (), (1,)]),
    truncated=st.sampled_from([(), (), (1,)]),
    dependent_launches=st.booleans(),
)


@given(jobs(), _STYLES)
def test_figures_are_bounded_add_up_and_agree_between_commands(job, style):
    with tempfile.TemporaryDirectory() as folder:
        check_all(write_traces(job, folder, style))


@settings(max_examples=25)
@given(jobs(), st.sampled_from([0, 20_000]))
def test_the_last_rank_is_the_one_that_truly_came_last(job, clock_skew_us):
    """Arrivals within a clock's error of each other may be given to either rank."""
    arrivals = {}
    for rank, tasks in enumerate(simulate(job)):
        for task in tasks:
            if task.comm and task.step and task.comm["purpose"] != "hidden":
                arrivals.setdefault(task.until[0][0], []).append((task.start, rank))
    surely, perhaps = Counter(), Counter()
    for members in arrivals.values():
        close = [rank for start, rank in members if start > max(members)[0] - 10]
        surely.update(close if len(close) == 1 else [])
        perhaps.update(close)
    with tempfile.TemporaryDirectory() as folder:
        result = rankwise.analyze(write_traces(job, folder, Style(clock_skew_us=clock_skew_us)))
    for rank in result.ranks:
        assert surely[rank.rank] <= rank.last_arrivals <= perhaps[rank.rank]
        assert perhaps[rank.rank] or job.hidden_barrier or not rank.caused_wait_us
