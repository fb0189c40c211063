import json

import numpy as np
import pytest

from benchmarks.change_points import NOISES
from rankwise import history
from rankwise.history import origin
from tests.histories import commit, git, noisy, plant, write

LISTS = ("regressions", "suspects", "improvements", "stopped", "machine_changes", "other_changes", "fixed", "accepted")


def events(**options):
    result = history.check(**options)
    return {(name, each.series.model, each.commit) for name in LISTS for each in getattr(result, name)}


def test_each_kind_of_event():
    plant(
        {
            "steady": noisy((100, 60)),
            "spike": noisy((100, 30), (200, 1), (100, 29)),
            "slower": noisy((100, 20), (110, 40)),
            "fewer/tokens_per_second": noisy((100, 50), (90, 10)),
            "faster": noisy((100, 30), (80, 30)),
            "mended": noisy((100, 20), (120, 10), (100, 30)),
            "half_mended": noisy((100, 20), (140, 10), (120, 30)),
            "overshot": noisy((100, 20), (120, 10), (80, 30)),
            "just_now": noisy((100, 59), (130, 1)),
            "tiny": noisy((100, 30), (100.5, 30), noise=0),
            "creeping": noisy((100, 20), (100.6, 20), (101.2, 20), noise=0),
            "gone": noisy((100, 40)),
            "weekly": [100 if at % 7 == 0 else None for at in range(60)],
            "odd/widgets": noisy((100, 30), (150, 30)),
            "broken/accuracy": ["pass"] * 57 + ["fail_accuracy"] * 3,
            "never/accuracy": ["fail_to_run"] * 60,
            "flaky/accuracy": (["pass"] * 9 + ["fail_accuracy"]) * 6,
            "zero/graph_breaks": [0] * 40 + [2] * 20,
        }
    )
    assert events() == {
        ("regressions", "slower", "c20"),
        ("regressions", "fewer", "c50"),
        ("improvements", "faster", "c30"),
        ("fixed", "mended", "c20"),
        ("regressions", "half_mended", "c20"),
        ("improvements", "half_mended", "c30"),
        ("fixed", "overshot", "c20"),
        ("improvements", "overshot", "c30"),
        ("suspects", "just_now", "c59"),
        ("regressions", "creeping", "c40"),
        ("stopped", "gone", "c39"),
        ("other_changes", "odd", "c30"),
        ("regressions", "broken", "c57"),
        ("suspects", "flaky", "c59"),
        ("regressions", "zero", "c40"),
    }
    tuned = events(thresholds={"lat*": 0.15}, better={"widgets": "lower"})
    assert {model for name, model, _ in tuned if name == "regressions"} == {
        "fewer",
        "half_mended",
        "odd",
        "broken",
        "zero",
    }


def test_a_drift_is_a_regression():
    plant({"m": (np.array(noisy((100, 100))) + np.arange(100) / 5).tolist()})
    assert {each.note for each in history.check().regressions} == {"gradual"}


def test_a_regression_stays_open_until_accepted_and_the_next_is_still_found(cli):
    plant({"m": noisy((100, 20), (110, 200))})
    done = cli("history", "check", "--json")
    (found,) = json.loads(done.stdout)["regressions"]
    assert (done.returncode, found["last_commit_before"], found["confidence"]) == (1, "c19", "high")
    assert found["change_share"] == pytest.approx(0.1, abs=0.01)
    assert "c19..c20" in cli("history", "check").stdout
    plant({"m": noisy((130, 1))}, first=220)
    assert cli("history", "accept", found["id"], "--reason", "meant").returncode == 0
    assert cli("history", "check").returncode == 0
    plant({"m": noisy((130, 4), seed=1)}, first=221)
    assert events() == {("accepted", "m", "c20"), ("regressions", "m", "c220")}


def test_thousands_of_steady_series_raise_no_alarm_and_do_not_hide_a_real_one():
    random, noises = np.random.default_rng(3), list(NOISES.values())
    series = {f"m{at}": (100 + 1.5 * noises[at % 7](random, 30)).round(3).tolist() for at in range(2000)}
    plant(series | {"real": noisy((100, 22), (112, 8), noise=0.02)})
    assert [each.series.model for each in history.check().regressions] == ["real"]


def test_a_short_run_at_another_level_is_only_a_suspect_where_many_series_have_two_levels():
    random = np.random.default_rng(0)
    plant({"m": [100] * 9 + [120] * 3})
    assert events() == {("regressions", "m", "c9")}
    plant({f"m{at}": random.choice([100, 120], 12, p=[0.7, 0.3]).tolist() for at in range(300)})
    assert (history.check().regressions, ("suspects", "m", "c9") in events()) == ((), True)


@pytest.mark.parametrize(("key", "words"), [("nvidia_driver", "nvidia_driver old -> new"), ("gpu", "old -> new")])
def test_a_change_of_driver_or_gpu_is_not_a_regression_and_does_not_close_one(monkeypatch, key, words):
    for first, name, levels in ((0, "old", [(100, 15), (110, 15)]), (30, "new", [(90, 15)])):
        monkeypatch.setattr(origin, "this_machine", lambda name=name: {"gpu": "G", "gpu_vendor": "nvidia", key: name})
        plant({"m": noisy(*levels), "other": noisy((100 + first, sum(length for _, length in levels)))}, first)
    assert events() == {
        ("regressions", "m", "c15"),
        ("machine_changes", "m", "c30"),
        ("machine_changes", "other", "c30"),
    }
    assert {each.note for each in history.check().machine_changes} == {words}


def test_other_branches_private_results_and_a_new_unit_do_not_count():
    plant({"m": noisy((100, 20))})
    plant({"m": noisy((150, 10))}, first=20, branch="feature")
    plant({"secret": noisy((100, 10), (150, 10))}, private=True)
    history.add(
        write("s.csv", "model,metric,value,unit,commit\n" + "".join(f"m,latency_ms,0.1,s,d{at}\n" for at in range(5))),
        branch="main",
    )
    assert (events(), "--private" in history.check().warnings[0]) == (set(), True)
    assert ("regressions", "secret", "c10") in events(private=True)


def test_a_failure_report_in_place_of_results_is_a_regression():
    plant({"m": [10] * 8, "m/FAILURE_REPORT": [None] * 8 + ["FAILURE"] * 2})
    assert events() == {("regressions", "m", "c8")}


def test_commits_that_a_file_names_are_ordered_by_git_and_a_heading_may_change_its_unit():
    git("init", "-b", "main")
    commits = [commit(str(at)) for at in range(8)]
    for at in reversed(range(8)):
        unit, value = ("ms", 1) if at < 4 else ("us", 2000)
        history.add(write("r.csv", f"commit,model,latency ({unit})\n{commits[at][:7]},m,{value}"))
    assert [(each.commit, each.change_share) for each in history.check().regressions] == [(commits[4], 1)]
