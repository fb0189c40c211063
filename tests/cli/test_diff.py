import json

import pytest

import rankwise
from tests.handmade import save, text_of
from tests.simulator import Job, Noise, Style, write_traces


def test_a_slowdown_is_found_and_placed(cli, healthy, slow_loader):
    printed = json.loads(cli("diff", healthy, slow_loader, "--json").stdout)
    assert printed["significant"]
    assert printed["change_us"] == pytest.approx(10_000, rel=0.1)
    assert "DataLoader" in printed["operators"][0]["name"]
    assert printed["ranks"][0]["name"] == "rank 2"
    kinds = {each["name"]: each["change_us"] for each in printed["kinds"]}
    assert (kinds["data_loading"], kinds["compute"]) == pytest.approx((2500, 0), abs=200)


def test_what_is_new_and_gone(cli, healthy, tmp_path):
    for rank in range(4):
        save(tmp_path / f"rank{rank}.json", text_of(healthy, rank).replace(b'"elementwise_gelu"', b'"fused_gelu"'))
    changed = {each.name: each.status for each in rankwise.diff(healthy, tmp_path).kernels if each.change_us}
    assert changed == {"elementwise_gelu": "gone", "fused_gelu": "new"}
    assert "1 new, 1 gone" in cli("diff", healthy, tmp_path).stdout


@pytest.mark.parametrize(("limit", "status"), [("5%", 1), ("5", 1), ("50%", 0), ("0.05", 2), ("lots", 2)])
def test_fail_above(cli, healthy, slow_loader, limit, status):
    assert cli("diff", healthy, slow_loader, "--fail-above", limit).returncode == status


def test_neither_a_speed_up_nor_noise_fails(cli, healthy, slow_loader, tmp_path):
    assert cli("diff", slow_loader, healthy, "--fail-above", "5%").returncode == 0
    runs = [write_traces(Job(dp=2, noise=Noise(step=0.15), seed=seed), tmp_path / str(seed)) for seed in (1, 2)]
    runs.sort(key=lambda run: rankwise.analyze(run).step_us)
    result = cli("diff", *runs, "--fail-above", "0%")
    assert (result.returncode, "within the noise" in result.stderr) == (0, True)
    assert result.stdout.startswith("No clear change")


def test_a_run_without_steps_cannot_be_set_against_one_with_them(cli, healthy, tmp_path):
    result = cli("diff", healthy, write_traces(Job(), tmp_path, Style(marks_steps=False)))
    assert (result.returncode, "profiler.step()" in result.stderr) == (2, True)
