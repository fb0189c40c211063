"""When the watcher asks for a profile, and what it makes of one. The records are simulated, and the diagnoses given."""

import time
from dataclasses import replace

import msgspec
import pytest

import rankwise
from rankwise.live.diagnoses import Diagnosis, diagnosis_path
from rankwise.live.follower import Follower
from rankwise.live.profiling import Profiling
from tests.step_logs import Fault, Run, simulate, write_rank

SLOW = Fault("backward", 0.04, range(200, 400), [2])


@pytest.fixture(scope="module")
def finding(slow_loader):
    """A real one, of rank 2."""
    return replace(rankwise.analyze(slow_loader).findings[0], gain_us=40_000, gain_share=0.28)


def write(folder, faults, diagnoses, **status):
    """`diagnoses` are by the first step of their window."""
    records = simulate(Run(faults=faults))
    for first in diagnoses:
        records["marks"][first - 1 : first + 9] = 1
        records["marks"][first : first + 8] = 3
    for rank in range(4):
        write_rank(folder, rank, records[:, rank], 4, **status)
    (follower := Follower(folder)).catch_up()
    for window in follower.undiagnosed():
        (path := diagnosis_path(folder, window.name)).parent.mkdir(exist_ok=True)
        path.write_bytes(msgspec.json.encode(diagnoses[window.first]))
    follower.load_diagnoses()
    return follower


def profile(step_ms, *findings, **fields):
    return Diagnosis("A verdict.", conclusive=True, step_us=step_ms * 1000, findings=findings, **fields)


@pytest.mark.parametrize(
    ("faults", "budget", "asks"),
    [
        ((), 0.01, False),
        ((SLOW,), 0.01, True),
        ((SLOW,), 0, False),
        ((SLOW, Fault("profiler", 2.5, [18])), 0.01, True),
        ((SLOW, Fault("profiler", 3.5, [18])), 0.01, False),  # one more would make 7 s, of the 6 that a young run has
        ((SLOW, Fault("profiler", 3.5, [18])), 0.02, True),
        ((Fault("forward", 0.05, range(100)),), 0.01, True),  # the first profile was of the warm-up
    ],
)
def test_it_asks_when_there_is_a_reason_and_the_budget_allows(tmp_path, faults, budget, asks):
    follower = write(tmp_path, faults, {10: profile(100)}, ended=False, time_ns=time.time_ns())
    Profiling(follower, budget).advance(follower.found([]))
    assert (tmp_path / ".request").exists() == asks


def test_a_profile_names_the_rank_that_the_phases_cannot(tmp_path, finding):
    write(tmp_path, (SLOW,), {10: profile(100), 250: profile(140, finding)})
    (alert,) = rankwise.analyze(tmp_path).run.alerts
    assert (alert.kind, alert.ranks, alert.step, alert.gain_us) == ("straggler", (2,), 200, 40_000)


def test_a_fault_that_was_there_before_does_not_explain_a_slowdown(tmp_path, finding):
    faults = Fault("loader", 0.04, range(400), [2]), Fault("backward", 0.05, range(200, 400))
    before = profile(140, finding, kinds_us={"communication": 5000})
    write(tmp_path, faults, {10: before, 250: profile(190, finding, kinds_us={"communication": 55_000})})
    first, second = rankwise.analyze(tmp_path).run.alerts
    assert (first.kind, first.ranks, first.step) == ("straggler", (2,), 0)
    assert (second.kind, second.step) == ("slowdown", 200)
    assert second.summary.endswith("Against the earlier profile, communication takes 50.0 ms more.")


def test_a_fault_of_the_profiled_steps_alone_raises_nothing(tmp_path, finding):
    write(tmp_path, (Fault("loader", 0.04, range(10, 18), [2]),), {10: profile(140, finding)})
    result = rankwise.analyze(tmp_path)
    assert result.run.alerts == ()
    assert "too brief" in " ".join(result.warnings)


def test_a_fault_from_the_start_is_closed_when_it_ends(tmp_path, finding):
    write(tmp_path, (Fault("loader", 0.04, range(150), [2]),), {10: profile(140, finding)})
    (alert,) = rankwise.analyze(tmp_path).run.alerts
    assert (alert.step, alert.end_step) == (0, 150)
    assert alert.summary.startswith("Rank 2 held the job back from the start until step 150.")


def test_steady_steps_and_a_clean_profile_are_an_all_clear(tmp_path):
    write(tmp_path, (), {10: profile(100)})
    result = rankwise.analyze(tmp_path)
    assert result.verdict == "No rank holds the job back."
    assert result.conclusive


def test_a_slowdown_that_begins_inside_a_window_has_its_own_start(tmp_path):
    write(tmp_path, (Fault("loader", 0.04, range(14, 400), [1]),), {10: profile(120)})
    (alert,) = rankwise.analyze(tmp_path).run.alerts
    assert (alert.ranks, alert.step) == ((1,), 14)
