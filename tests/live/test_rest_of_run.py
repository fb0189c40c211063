"""Real jobs whose window, steps 5 to 12, is healthy, and whose other steps may not be."""

import json
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.core.terminal import to_json
from tests.ranks import run_ranks
from tests.recorded import recorded

STEP_S = 0.04


def train(rank, late_ranks, late_steps, delay_s):
    optimiser = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    for step in range(64):
        time.sleep(STEP_S + (delay_s if rank in late_ranks and step in late_steps else 0))
        dist.all_reduce(torch.ones(1))
        optimiser.step()


def analysed(folder, late_ranks, late_steps, delay_s):
    loop = partial(train, late_ranks=late_ranks, late_steps=late_steps, delay_s=delay_s)
    run_ranks(recorded, 2, loop, folder, {})
    return rankwise.analyze(folder)


def test_a_rare_pause_on_one_rank_is_named_from_the_records(tmp_path):
    result = analysed(tmp_path, [1], (20, 35, 50), 1.0)
    assert result.verdict.startswith("Rank 1 stalls the job every 15 steps")
    assert "missed where the time goes" in result.verdict
    assert not result.conclusive
    finding = result.findings[0]
    assert finding.steps == (20, 35, 50)
    assert finding.overall_share == pytest.approx(3 / (3 + 64 * STEP_S), abs=0.1)
    assert json.loads(to_json(result))["rest_of_run"]["like_windows"] is False
    result.write_html(tmp_path / "report.html")
    assert "missed where the time goes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("steps", "delay_s"), [((20, 35, 50), 0.6), (range(25, 99), 0.05)], ids=["pauses", "slows"])
def test_a_loss_of_all_ranks_outside_the_window_is_no_all_clear_and_blames_nobody(tmp_path, steps, delay_s):
    result = analysed(tmp_path, [0, 1], steps, delay_s)
    assert result.verdict.startswith("The recorded window missed where the time goes")
    assert "No rank holds the job back" not in result.verdict
    assert not result.conclusive
    assert [finding for finding in result.findings if not finding.upper_bound] == []


def test_a_rank_that_turns_slow_after_the_window_is_named(tmp_path):
    result = analysed(tmp_path, [0], range(25, 99), 0.04)
    assert result.verdict.startswith("Rank 0 holds the job back from step 2")
    assert result.findings[0].began.step == pytest.approx(25, abs=2)


def with_delays(rank, delays):
    optimiser = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    for step in range(90):
        time.sleep(STEP_S + sum(delay_s for ranks, steps, delay_s in delays if rank in ranks and step in steps))
        dist.all_reduce(torch.ones(1))
        optimiser.step()


def analysed_with(folder, *delays):
    run_ranks(recorded, 2, partial(with_delays, delays=delays), folder, {})
    return rankwise.analyze(folder)


def test_a_rank_that_recovers_after_the_window_is_not_said_to_hold_the_whole_run_back(tmp_path):
    result = analysed_with(tmp_path, ([1], range(15), 0.06))
    assert "Rank 1 recovered after step 1" in result.verdict
    assert not result.conclusive


def test_a_later_fault_is_kept_beside_a_larger_one_in_the_window(tmp_path):
    result = analysed_with(tmp_path, ([1], range(15), 0.08), ([0], range(40, 90), 0.03))
    assert {finding.ranks for finding in result.findings if not finding.upper_bound} == {(0,), (1,)}
    assert result.verdict.startswith("Rank 0 holds the job back from step ")


def test_a_hiccup_in_the_window_hides_no_saves_outside_it(tmp_path):
    result = analysed_with(tmp_path, ([0, 1], [8], 0.3), ([0], (30, 55, 80), 0.4))
    assert result.verdict.startswith("Rank 0 stalls the job every 25 steps")


def test_ranks_that_pause_in_turn_are_both_named(tmp_path):
    result = analysed_with(tmp_path, ([0], (20, 50, 80), 0.5), ([1], (35, 65), 0.5))
    assert result.verdict.startswith("Ranks 0 and 1 take turns to stall the job every 15 steps")


def test_a_steady_run_bears_its_window_out(tmp_path):
    result = analysed(tmp_path, [], (), 0)
    assert result.rest_of_run.like_windows
    assert result.rest_of_run.step_us == pytest.approx(result.step_us, rel=0.2)
    assert "missed" not in result.verdict
    assert rankwise.analyze(tmp_path / "iteration_5").rest_of_run is None
