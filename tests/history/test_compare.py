import pytest

import rankwise
from rankwise import history
from rankwise.core.terminal import to_json
from rankwise.history import origin
from rankwise.history.render.markdown import render
from tests.histories import commit, git, noisy, plant, write
from tests.simulator import Fault, Job, write_traces


def models(items):
    return sorted(each.series.model if hasattr(each, "series") else each.model for each in items)


def test_aggregates_cover_common_models_and_failures_are_split():
    good, bad = "pass", "fail_accuracy"
    plant(
        {
            "a/speedup": [2] * 21,
            "b/speedup": [8] * 20 + [2],
            "dropped/speedup": [100] * 20,
            "added/speedup": [None] * 20 + [100],
            "new/speedup": [50] * 21,
            "new/accuracy": [good] * 5 + [bad] * 3 + [good] * 12 + [bad],
            "flaky/accuracy": [good, good, good, bad, good] * 4 + [bad],
            "old/accuracy": [bad] * 21,
            "mended/accuracy": [bad] * 20 + [good],
        }
    )
    result = history.compare("c19", "c20")
    assert vars(result.geomean_speedup) == {"base": 4, "head": 2, "models": 2}
    assert vars(result.pass_rate) == {"base": pytest.approx(4 / 6, abs=1e-3), "head": 0.5, "models": 6}
    assert (result.only_base, result.only_head, models(result.regressions)) == (("dropped",), ("added",), ["b"])
    lists = (result.new_failures, result.flaky_failures, result.existing_failures, result.fixed_failures)
    assert [*map(models, lists)] == [["new"], ["flaky"], ["old"], ["mended"]]


def test_each_series_is_judged_by_its_own_noise():
    plant(
        {
            "quiet": noisy((100, 30), (105, 1), noise=0.002),
            "loud": [*noisy((100, 30), noise=0.06), 112],
            "two_valued": [100, 100, 100, 100, 130] * 5 + [100] * 5 + [130],
            "lucky_base": noisy((100, 29), (70, 1), (100, 1)),
            "base_did_it": noisy((100, 29), (130, 2)),
            "young": [None] * 29 + [100, 115],
        }
    )
    found = {each.series.model: each.confidence for each in history.compare("c29", "c30").regressions}
    assert found == {"quiet": "medium", "young": "low"}


def test_the_base_is_the_merge_base_or_its_nearest_ancestor_with_results(cli):
    def run(value):
        history.add(write("r.csv", f"model,metric,value\nm,latency_ms,{value}\n"))

    git("init", "-b", "main")
    for at in range(6):
        measured = commit(str(at))
        run(100)
    commit("not measured")
    git("branch", "feature")
    commit("main moves on")
    run(50)
    git("checkout", "feature")
    commit("the change")
    run(120)
    result = history.compare("main", "HEAD")
    assert (result.base, result.regressions[0].change_share, "1 commit before" in result.warnings[0]) == (
        measured,
        0.2,
        True,
    )
    done = cli("history", "compare", "main", "feature", "--fail")
    assert (done.returncode, "| `m` | `latency_ms` | 100 ms | 120 ms | +20% |" in done.stdout) == (1, True)
    with pytest.raises(rankwise.RankwiseError, match="no results for nowhere"):
        history.compare("main", "nowhere")


def test_two_configurations_at_one_commit():
    history.add(
        write("r.csv", "model,dtype,latency_ms\na,fp32,8\nb,fp32,8\nc,fp32,1\na,int8,4\nb,int8,1\n"), commit="x"
    )
    result = history.compare("dtype=fp32", "dtype=int8")
    assert (result.relative_speed, result.only_base, models(result.improvements)) == (4, ("c",), ["a", "b"])
    with pytest.raises(rankwise.RankwiseError, match="There are dtype=fp32 and dtype=int8"):
        history.compare("dtype=fp32", "dtype=fp8")


def test_a_new_driver_is_not_the_pull_requests_fault(monkeypatch):
    for first, values in ((0, [100] * 10), (10, [150])):
        monkeypatch.setattr(origin, "this_machine", lambda first=first: {"nvidia_driver": str(first)})
        plant({"m": values}, first)
    result = history.compare("c9", "c10")
    assert (result.worse, result.other_changes[0].note) == (False, "the machine changed: nvidia_driver 0 -> 10")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(Fault("link", 6, (0, 1, 2, 3)), "collective"), (Fault("compute", 1.8, (0, 1, 2, 3)), "kernel")],
    ids=["link", "compute"],
)
def test_analyses_say_what_changed(healthy, tmp_path, fault, kind):
    for name, traces in (("base", healthy), ("head", write_traces(Job(faults=(fault,)), tmp_path / "slow"))):
        history.add(write(f"{name}.json", to_json(rankwise.analyze(traces))), commit=name)
    result = history.compare("base", "head")
    assert next(each.kind for each in result.regressions[0].parts if each.kind != "finding") == kind
    assert f"- {kind} `" in render(result, False)


def test_names_stay_text_in_markdown():
    plant({"a|b `x` @team <img>\x1b": [1, 2]})
    assert "| `` a\\|b `x` @team <img>? `` |" in render(history.compare("c0", "c1"), False)


def test_a_nightly_suite_finds_its_own_base_and_a_lost_series_is_listed():
    plant({"quick": [1] * 11, "quick/memory": [1] * 10})
    plant(
        {"big": [100] * 8 + [None, None, 300], "broken": ["OOM"] * 8 + [None, None, "OOM"]}, labels={"suite": "nightly"}
    )
    result = history.compare("c9", "c10")
    assert (models(result.regressions), models(result.existing_failures)) == (["big"], ["broken"])
    assert (result.only_base, "its base is c7" in result.warnings[0]) == (("quick: memory",), True)


def test_an_old_flake_does_not_excuse_failing_every_attempt():
    plant({"m": [1] * 20})
    for attempt in range(1, 5):
        plant({"m": [None] * 3 + ["timeout" if attempt == 1 else None] + [None] * 16 + ["crash"]}, attempt=attempt)
        assert bool(history.compare("c19", "c20").new_failures) == (attempt > 2)


@pytest.mark.parametrize(
    ("base", "head", "kind"),
    [((8, 16), (8, 0), "new"), ((8, 16, 32), (8, 16, 0), "new"), ((8,), (0, 8), "flaky")],
)
def test_an_inductor_failure_at_one_batch_size_is_not_a_retry(base, head, kind):
    for name, sizes in (("base", base), ("head", head)):
        lines = "".join(f"cuda,m,{size},{2.0 * bool(size)}\n" for size in sizes)
        history.add(write("inductor.csv", f"dev,name,batch_size,speedup\n{lines}"), commit=name)
    result = history.compare("base", "head")
    assert (models(getattr(result, f"{kind}_failures")), result.worse) == (["m"], kind == "new")
    assert result.pass_rate.head == (kind == "flaky")
