import gzip
from dataclasses import replace
from statistics import fmean

import pytest

import rankwise
from tests.long_runs import Run, write


def analyse(run, folder):
    write(run, folder)
    return rankwise.analyze(folder, workers=1)


@pytest.mark.parametrize("layout", ["ddp", "tp"])
@pytest.mark.parametrize("hosts", [False, True])
@pytest.mark.parametrize("delay_ms", [5, 60])
def test_the_late_rank_its_first_step_and_its_cost(tmp_path, layout, hosts, delay_ms):
    run = Run(layout, 8, late=(5,), delay_ms=delay_ms, during=range(170, 300), hosts=hosts)
    true_gain_us = (
        fmean(write(run, tmp_path / "late")[170:]) - fmean(write(replace(run, late=()), tmp_path / "fixed")[170:])
    ) / 1000
    (finding,) = rankwise.analyze(tmp_path / "late", workers=1).findings
    assert (finding.ranks, finding.began.step, finding.began.until_step) == ((5,), pytest.approx(170, abs=2), None)
    assert finding.gain_us == pytest.approx(true_gain_us, rel=0.1, abs=2000)
    assert ("on node5" in finding.summary) == hosts


@pytest.mark.parametrize("seed", range(12))
def test_a_healthy_run_blames_nobody(tmp_path, seed):
    run = Run(
        ("ddp", "tp")[seed % 2], 4, (14, 60, 600)[seed % 3], jitter=(0.01, 0.2)[seed // 6], hosts=seed > 3, seed=seed
    )
    result = analyse(run, tmp_path)
    assert result.findings == ()
    assert result.conclusive or run.jitter > 0.1


def test_from_the_start_for_a_while_and_now_and_then(tmp_path):
    (always,) = analyse(Run(ranks=2, late=(0,)), tmp_path / "a").findings
    assert (always.ranks, always.began.from_start, "from the start on" in always.summary) == ((0,), True, True)
    (over,) = analyse(Run(late=(1, 2), delay_ms=20, during=range(100, 160)), tmp_path / "b").findings
    assert (over.ranks, over.began.step, over.began.until_step) == ((1, 2), 100, 159)
    (rare,) = analyse(Run(steps=1500, late=(3,), delay_ms=80, during=range(600, 1500, 10)), tmp_path / "c").findings
    assert (rare.ranks, rare.began.step, rare.gain_us) == (
        (3,),
        pytest.approx(600, abs=12),
        pytest.approx(8000, rel=0.2),
    )


def test_without_steps_it_gives_the_time(tmp_path):
    run = Run("tp", late=(2,), during=range(100, 300), marks_steps=False)
    lengths = write(run, tmp_path)
    (finding,) = rankwise.analyze(tmp_path).findings
    assert (finding.ranks, finding.began.step) == ((2,), None)
    assert finding.began.after_s == pytest.approx(sum(lengths[:100]) / 1e9, abs=0.2)


def test_a_run_beyond_the_budget_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.pipeline.long_run.MOST_CALLS", 8000)
    result = analyse(Run(steps=4000, late=(1,), during=range(2500, 4000)), tmp_path)
    (finding,) = result.findings
    assert (finding.ranks, finding.began.step) == ((1,), pytest.approx(2500, abs=150))
    assert finding.gain_us == pytest.approx(10_000, rel=0.2)
    assert (result.collectives.matched, "To bound memory" in result.warnings[0]) == (12_000, True)


def test_bandwidth_comes_from_the_transfer_alone(tmp_path):
    (row,) = analyse(Run(late=(1,), hosts=True), tmp_path).collectives.bandwidth
    assert (row.count, row.algorithm_gb_per_s, row.bus_gb_per_s) == (
        900,
        pytest.approx(10, 0.03),
        pytest.approx(15, 0.03),
    )


def test_too_little_evidence_is_said(tmp_path):
    assert analyse(Run(steps=6, late=(1,)), tmp_path / "short").verdict.startswith("Too little evidence")
    write(Run(late=(1,)), tmp_path / "part")
    next(tmp_path.glob("part/*/rank1*")).write_bytes(b"")
    result = rankwise.analyze(tmp_path / "part")
    assert (result.conclusive, result.findings, result.missing_ranks) == (False, (), (1,))
    with pytest.raises(rankwise.RankwiseError, match="two runs"):
        rankwise.analyze(tmp_path)
    with pytest.raises(rankwise.RankwiseError, match="needs traces"):
        result.write_timeline(tmp_path / "timeline.json")


def test_damaged_cut_and_unzipped_logs_still_tell(tmp_path):
    write(Run(late=(1,)), tmp_path)
    first, second, third, fourth = sorted(tmp_path.glob("*/*.gz"))
    first.write_bytes(first.read_bytes()[:-900])
    text = gzip.decompress(second.read_bytes())
    second.write_bytes(gzip.compress(text[:5000] + b"\0\xff" + text[5200:]))
    third.with_suffix("").write_bytes(gzip.decompress(third.read_bytes()).replace(b"\n", b"\r\n\r\n"))
    result = rankwise.analyze(tmp_path)
    assert (result.findings[0].ranks, sum("damaged passage" in each for each in result.warnings)) == ((1,), 2)
    fourth.write_bytes(gzip.decompress(fourth.read_bytes()).replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(rankwise.RankwiseError, match="later rankwise"):
        rankwise.analyze(tmp_path)


@pytest.mark.parametrize("layout", ["ddp", "tp"])
def test_a_slowdown_of_all_ranks_is_no_all_clear(tmp_path, layout):
    result = analyse(Run(layout, late=(0, 1, 2, 3), delay_ms=160, during=range(150, 300)), tmp_path)
    (finding,) = result.findings
    assert (finding.kind, finding.began.step, finding.upper_bound) == ("slowdown", 150, True)
    assert finding.gain_us == pytest.approx(160_000, rel=0.05)
    assert result.replay_error is None


@pytest.mark.parametrize("hosts", [False, True])
def test_a_rare_long_stall_has_its_rank_its_period_and_its_share(tmp_path, hosts):
    run = Run(steps=600, late=(2,), delay_ms=1400, during=range(50, 600, 100), hosts=hosts)
    result = analyse(run, tmp_path)
    (alert,) = result.run.alerts
    assert (alert.kind, alert.ranks, alert.period_steps) == ("periodic_stall", (2,), 100)
    assert result.findings[0].overall_share == pytest.approx(0.25, abs=0.03)


def test_a_few_steps_are_enough_for_a_rank_that_is_far_behind_in_each(tmp_path):
    (finding,) = analyse(Run(steps=8, late=(1,), delay_ms=100), tmp_path).findings
    assert (finding.ranks, finding.began.from_start) == ((1,), True)
