"""Dumps whose calls match in kind and size, and come from different places in the code."""

import pickle

import pytest

import rankwise
from tests.failures.test_dumps import dump

LINES = {"train": 10, "metric": 20, "save": 30, "finalize": 40, "wait_first": 50, "release": 52}
STEPS = ["train"] * 6


def hang(folder, paths):
    """Each path is the places of one rank's calls. A call finishes if every rank has made that many."""
    finished = min(map(len, paths)) - (len(set(map(len, paths))) == 1)
    for rank, path in enumerate(paths):
        content = dump(rank, [("0", "all_reduce", 1, "Float")] * len(path), finished)
        content["pg_config"]["0"]["ranks"] = str(list(range(len(paths))))
        for entry, place in zip(content["entries"], path, strict=True):
            function = "take_turns" if place in ("wait_first", "release") else place
            entry["frames"] = [
                {"filename": "/env/torch/distributed/distributed_c10d.py", "line": 7, "name": "all_reduce"},
                {"filename": f"/host{rank}/job/sync.py", "line": 3, "name": "helper"},
                {"filename": f"/host{rank}/job/fit.py", "line": LINES[place], "name": function},
            ]
        if len(paths) < 4:
            content["pg_config"] = {"0": content["pg_config"]["0"]}
        (folder / f"dump{rank}").write_bytes(pickle.dumps(content, 2))
    return rankwise.hang(folder)


def one_differs(odd, usual, rank=2, world_size=4):
    return [odd if other == rank else usual for other in range(world_size)]


def test_an_extra_call_is_blamed_and_not_the_ranks_that_had_finished(tmp_path):
    result = hang(tmp_path, one_differs([*STEPS, "save", "finalize"], [*STEPS, "finalize"]))
    (cause,) = result.causes
    assert (cause.ranks, cause.reason, cause.confidence, cause.collective.seq) == ((2,), "site_mismatch", "high", 7)
    assert "from fit.py:30 in save, and ranks 0, 1 and 3 from fit.py:40 in finalize" in result.verdict


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        ([*STEPS, "save", *STEPS, "finalize"], [*STEPS, *STEPS, "finalize"], "1 call more"),
        ([*STEPS, "save", "save", *STEPS], [*STEPS, *STEPS], "2 calls more"),
        ([*STEPS, *STEPS, "finalize"], [*STEPS, "save", *STEPS, "finalize"], "skipped 1 call"),
        (["train", "metric"] * 3 + ["metric", "train", "metric"], ["train", "metric"] * 5, "skipped 1 call"),
        ([*STEPS, "save", "metric"], [*STEPS, "finalize"], "fit.py:30 in save"),
        ([*STEPS, "metric"], [*STEPS, "train"], "fit.py:20 in metric"),
    ],
)
def test_the_call_at_which_the_paths_parted_is_named(tmp_path, odd, usual, words):
    (cause,) = hang(tmp_path, one_differs(odd, usual)).causes
    assert (cause.ranks, cause.reason, cause.collective.seq) == ((2,), "site_mismatch", 7)
    assert words in cause.summary


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("odd", "usual"),
    [
        ([*STEPS, "save", "finalize"], [*STEPS, "finalize"]),
        (["save", *STEPS, "finalize"], ["save", *STEPS, "save", "finalize"]),
    ],
)
def test_between_two_ranks_it_is_the_one_that_broke_the_habit(tmp_path, odd, usual, rank):
    (cause,) = hang(tmp_path, one_differs(odd, usual, rank, world_size=2)).causes
    assert (cause.ranks, cause.reason, cause.confidence) == ((rank,), "site_mismatch", "medium")


@pytest.mark.parametrize(
    ("first", "others"),
    [
        (["train", "release", *STEPS], ["train", "wait_first", *STEPS]),
        (["train", "release", "train"], ["train", "wait_first", "train"]),
        (["save"] + ["train", "metric"] * 4, ["save"] + ["metric", "train"] * 4),
        (["save"] * 7, ["train"] * 7),
        (["train", "save"] * 4, ["train", "metric"] * 4),
    ],
    ids=[
        "rank 0 went first",
        "and only just",
        "they alternate",
        "it runs another program",
        "it always takes its own branch",
    ],
)
def test_healthy_ranks_may_meet_from_different_places(tmp_path, first, others):
    late = hang(tmp_path, [first, others, others, others[:-1]])
    assert [(cause.ranks, cause.reason) for cause in late.causes] == [((3,), "never_arrived")]
    assert hang(tmp_path, [first, others, others, others]).culprits == ()


def test_with_no_sign_of_which_side_is_wrong_a_majority_is_not_blamed_firmly(tmp_path):
    result = hang(tmp_path, one_differs([*STEPS, "train"], STEPS))
    assert result.causes[0].confidence == "medium"
    assert "only rank 2 made that call" in result.verdict
