import gzip
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard

import rankwise
from tests.handmade import collective, load, save, step, text_of, trace, verdicts
from tests.simulator import Fault, Job, Style, write_traces

CULPRIT = [("straggler", (2,), "data_loading")]


@pytest.fixture
def copy(slow_loader, tmp_path):
    return shutil.copytree(slow_loader, tmp_path / "run [1]")


@pytest.mark.parametrize(
    "name",
    [
        "iteration_10/rank{}_trace.json.gz",
        "node{0}/logs/host_{0}77.17000000.pt.trace.json",
        "dp0_pp0_tp{0}_rank{0}.1700.pt.trace.json.gz",
        "1700.5-TP-{}.trace.json.gz",
        "Rank_{}/TRACE.JSON",
    ],
)
def test_layouts_that_people_have(slow_loader, tmp_path, name):
    for rank in range(4):
        save(tmp_path / name.format(rank), load(slow_loader, rank))
    save(tmp_path / "config.json", {"lr": 1})
    save(tmp_path / "train.log", b"loss 1.0")
    result = rankwise.analyze(tmp_path)
    assert (verdicts(result), result.warnings) == (CULPRIT, ())


def test_folders_files_globs_and_workers_give_one_answer(copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    expected = rankwise.analyze(copy.name, workers=1)
    assert verdicts(expected) == CULPRIT
    assert rankwise.analyze("*/rank?_*.gz") == expected
    assert rankwise.analyze([copy.name, f"{copy.name}/rank1_trace.json.gz"], workers=2) == expected


def test_the_header_outranks_the_name_and_the_name_stands_in_for_it(slow_loader, tmp_path):
    for rank in range(4):
        content = load(slow_loader, rank)
        save(tmp_path / "misnamed" / f"rank{3 - rank}.json", content)
        del content["distributedInfo"]
        save(tmp_path / "headless" / f"rank{rank}.json", content)
        save(tmp_path / "counted" / f"run7_{rank}.json", content)
    assert verdicts(rankwise.analyze(tmp_path / "misnamed")) == CULPRIT
    assert verdicts(rankwise.analyze(tmp_path / "headless")) == CULPRIT
    assert verdicts(rankwise.analyze(tmp_path / "counted")) == CULPRIT


@pytest.mark.parametrize("folders", [("iteration_10", "iteration_50"), ("early", "late")])
def test_windows_of_one_job_are_analysed_together(tmp_path, folders):
    job = Job(steps=3, faults=(Fault("data_loading", 10_000, (2,)),))
    write_traces(job, tmp_path / folders[0])
    write_traces(replace(job, seed=1), tmp_path / folders[1], Style(first_step=50, origin_us=5.1e9))
    result = rankwise.analyze(tmp_path)
    assert (result.steps, result.collectives.matched, verdicts(result)) == (6, 24, CULPRIT)
    assert result.findings[0].gain_us == pytest.approx(10_000, rel=0.1)


def test_different_jobs_are_listed_and_can_be_chosen(healthy, slow_loader, tmp_path):
    shutil.copytree(healthy, tmp_path / "a")
    shutil.copytree(slow_loader, tmp_path / "b")
    write_traces(Job(dp=2), tmp_path / "c")
    with pytest.raises(rankwise.MixedJobsError, match=r"--job 3 .*c \(ranks 0 and 1 of 2") as caught:
        rankwise.analyze(tmp_path)
    assert [len(files) for files in caught.value.jobs] == [4, 4, 2]
    assert verdicts(rankwise.analyze(tmp_path, job=2)) == CULPRIT
    with pytest.raises(rankwise.RankwiseError, match="no job 4"):
        rankwise.analyze(tmp_path, job=4)


def test_a_copy_in_another_compression_counts_once(copy):
    save(copy / "rank0_trace.json.zst", zstandard.compress(text_of(copy, 0)))
    (copy / "loop").symlink_to(copy)
    result = rankwise.analyze(copy)
    assert (result.steps, verdicts(result)) == (6, CULPRIT)
    assert ["is a copy of" in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize("content", [b"", b"\x1f\x8b\x08 not gzip", b'{"traceEvents": []}'])
def test_an_unreadable_file_is_named_and_the_rest_analysed(copy, content):
    (copy / "rank0_trace.json.gz").write_bytes(content)
    result = rankwise.analyze(copy)
    assert "rank0_trace.json.gz cannot be read" in result.warnings[0]
    assert (verdicts(result), result.findings[0].confidence) == (CULPRIT, "medium")


def test_a_truncated_file_gives_its_whole_steps(copy):
    text = text_of(copy, 1)
    kernels = text.index(b'"cat": "kernel"')
    packed = gzip.compress(text[: kernels + (len(text) - kernels) * 3 // 4])
    (copy / "rank1_trace.json.gz").write_bytes(packed[:-9])
    result = rankwise.analyze(copy)
    assert [step.number for step in result.ranks[1].steps] == [10, 11, 12, 13]
    assert "Whole: steps 10-13. Left out: steps 14 and 15." in result.warnings[0]
    assert verdicts(result) == CULPRIT
    assert result.findings[0].gain_us == pytest.approx(10_000, rel=0.1)


@pytest.mark.parametrize("share", [0.001, 0.05, 0.3, 0.6, 0.8, 0.9, 0.99])
def test_a_rank_cut_anywhere_is_never_blamed(healthy, tmp_path, share):
    folder = shutil.copytree(healthy, tmp_path / "run")
    text = text_of(folder, 3)
    save(folder / "rank3_trace.json.gz", text[: int(share * len(text))])
    result = rankwise.analyze(folder)
    assert verdicts(result) == []
    assert any("rank3_trace.json.gz" in warning for warning in result.warnings)


@pytest.mark.parametrize("cut_ranks", [(1,), (0, 1, 2, 3)])
@pytest.mark.parametrize("share", [0.2, 0.35, 0.5, 0.65, 0.8, 0.97])
def test_a_cut_gloo_trace_gives_the_culprit_or_no_verdict(tmp_path, cut_ranks, share):
    for rank in range(4):
        text = text_of(Path(__file__).parents[2] / "examples" / "slow_loader", rank)
        save(tmp_path / f"rank{rank}.json", text[: int(share * len(text))] if rank in cut_ranks else text)
    result = rankwise.analyze(tmp_path)
    assert verdicts(result) == CULPRIT or (len(cut_ranks) == 4 and not result.conclusive and not verdicts(result))


def test_repairs_are_counted(copy):
    save(copy / "rank1_trace.json.gz", text_of(copy, 1).replace(b'aten::gelu"', b'aten::"gelu"', 3))
    result = rankwise.analyze(copy)
    assert result.warnings == ("rank1_trace.json.gz: repaired 3 events (3 with a bare quote or backslash).",)
    assert verdicts(result) == CULPRIT


def test_a_step_marker_that_matches_nothing_is_the_whole_message(copy):
    (copy / "rank0_trace.json.gz").write_bytes(b"")
    with pytest.raises(rankwise.RankwiseError, match=r"^[^:]*rank1_trace\.json\.gz: no event matches the step marker"):
        rankwise.analyze(copy, step_marker="absent")


def test_a_file_named_after_the_step_marker_gets_the_usual_message(tmp_path):
    with pytest.raises(rankwise.RankwiseError, match=r"^No usable trace.*cannot be read: it is empty"):
        rankwise.analyze(save(tmp_path / "step marker.json", b""))


def test_a_worker_that_dies_ends_in_a_message(healthy, monkeypatch):
    monkeypatch.setattr("rankwise.pipeline.workers.reader_for", lambda *_: os._exit(9))
    with pytest.raises(rankwise.RankwiseError, match="worker process died"):
        rankwise.analyze(healthy, workers=2)


def test_many_windows_in_one_folder_are_one_job_even_with_a_clock_that_is_hours_off(tmp_path):
    for window in range(80):
        for rank in range(2):
            start = window * 2e7 + rank * 1e10
            events = [step(10 * window, start, 1000), collective(start + 200, 100, (0, 1))]
            save(tmp_path / f"rank{rank}.{window}.json", trace(events, rank, 2))
    result = rankwise.analyze(tmp_path, workers=1)
    assert result.steps == 80
    assert result.collectives.matched == 80
