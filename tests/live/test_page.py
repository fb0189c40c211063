"""The page of a whole run, in real browsers."""

from playwright.sync_api import expect

import rankwise
from tests import long_runs
from tests.browsers import MARKUP, hover, press
from tests.step_logs import Fault, Run, write


def test_it_plots_the_steps_and_the_ranks_and_lists_the_alerts(visit, tmp_path):
    run = Run(
        ranks=200, steps=1000, faults=(Fault("loader", 0.05, range(500, 1000), [5]),), jitter=0, spikes=0, wander=0
    )
    write(run, tmp_path / "run", error=MARKUP)
    page = visit(rankwise.analyze(tmp_path / "run"))
    expect(page.locator("h1")).to_have_text("Rank 5 holds the job back from step 500 on")
    assert "150 ms on average" in hover(page, page.locator("#steps canvas"), 0.9, 100)
    assert "100 ms on average" in hover(page, page.locator("#steps canvas"), 0.2, 100)
    tip = hover(page, page.locator("#ranks canvas"), 0.9, 9)
    assert tip.startswith("Rank 4-7")
    assert tip.endswith("50 ms late a step")
    page.locator("#steps .plot").focus()
    assert "150 ms on average" in press(page, "End")
    expect(page.locator(".inputs")).to_contain_text(str(tmp_path / "run"))
    expect(page.locator("#alerts li")).to_contain_text("straggler · open")
    expect(page.locator("#time")).to_contain_text("straggler (rank 5)")
    expect(page.locator("#missing")).to_contain_text(MARKUP)


def test_collective_records_have_the_same_page(visit, tmp_path):
    long_runs.write(long_runs.Run(late=(1,), during=range(100, 300)), tmp_path / "run")
    page = visit(rankwise.analyze(tmp_path / "run"))
    expect(page.locator("#alerts li")).to_contain_text("Rank 1 holds the job back from step 10")
