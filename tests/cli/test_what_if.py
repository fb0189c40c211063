import json

import pytest

from tests.simulator import Job, write_traces


def test_a_question_in_text_and_in_json(cli, slow_loader):
    assert cli("what-if", slow_loader, "--like-peers", "2").stdout.startswith("With rank 2 like the peers")
    printed = json.loads(cli("what-if", slow_loader, "--like-peers", "1-2", "--json").stdout)
    assert printed["gain_us"] == pytest.approx(10_000, rel=0.1)


def test_a_group_goes_by_its_ranks_name_or_purpose(cli, healthy):
    gains = {
        json.loads(cli("what-if", healthy, "--group", group, "--json").stdout)["gain_us"]
        for group in ("0-3", "1", "data")
    }
    assert len(gains) == 1
    assert gains.pop() > 0


@pytest.mark.parametrize("option", ["--like-peers", "--group", "--overlap"])
def test_bad_ranks_get_an_example(cli, healthy, option):
    result = cli("what-if", healthy, "--kernels", "gemm", option, "3-1")
    assert (result.returncode, "0-3,8" in result.stderr) == (2, True)


def test_several_values_give_a_table_and_a_page(cli, healthy, tmp_path):
    result = cli(
        "what-if", healthy, "--microbatches", "2,4", "--bandwidth", "data=1,2GB/s", "--html", tmp_path / "a.html"
    )
    assert result.stdout.count("--bandwidth data=") == 4
    assert "Micro-batches/s" in result.stdout
    assert "Assumes:" in result.stdout
    assert (tmp_path / "a.html").exists()


def test_a_refusal_says_what_to_measure(cli, healthy):
    result = cli("what-if", healthy, "--data-parallel", "16")
    assert result.returncode == 2
    assert "--fabric" in result.stderr


def test_the_options_that_analyze_suggests_give_its_prediction(cli, tmp_path):
    folder = write_traces(Job(dp=1, pp=3, microbatches=3, split=(3, 3, 6), steps=4), tmp_path)
    assert "Try:        With 1 layer moved from stage 2" in cli("analyze", folder).stdout
    best = json.loads(cli("analyze", folder, "--json").stdout)["findings"][0]["best_change"]
    assert best["options"].count("--move-layers") == 2
    printed = json.loads(cli("what-if", folder, *best["options"].split(), "--json").stdout)
    assert printed["predicted_step_us"] == pytest.approx(best["predicted_step_us"])
