"""NCCL's dumps: written here for jobs whose fault is known, and published ones."""

import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankwise
from rankwise.core.pickles import NotPlainError, load_plain
from tests import long_runs

PUBLIC = Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "hangs"
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def routine(rank, steps=4):
    """Calls as (group, name, elements, dtype): a pair's all-gather, a message between the pairs, the world's two."""
    message = "send 0->1" if rank < 2 else "recv 1<-0"
    one = [(str(1 + rank // 2), "_all_gather_base", 8, "Float"), (str(3 + rank % 2), message, 8, "Float")]
    return ([*one, ("0", "all_reduce", 100, "Float"), ("0", "broadcast", 1, "Long")]) * steps


def dump(rank, calls, finished, only_active=False):
    own = [name for name, members in GROUPS.items() if rank in members]
    counts = {name: [0, 0] for name in own}
    status = {str(own.index(name)): {"last_enqueued_collective": -1, "last_completed_collective": -1} for name in own}
    entries = []
    for index, (group, name, elements, dtype) in enumerate(calls):
        is_p2p = name.startswith(("send", "recv"))
        counts[group][is_p2p] += 1
        for key in ["last_enqueued_collective"] + ["last_completed_collective"] * (index < finished):
            status[str(own.index(group))][key] = counts[group][is_p2p]
        entry = {"record_id": index, "pg_id": own.index(group), "process_group": (group, "undefined")}
        entry |= {"collective_seq_id": counts[group][0], "p2p_seq_id": counts[group][1], "is_p2p": is_p2p}
        entry |= {"profiling_name": f"nccl:{name}", "time_created_ns": 10**18 + index, "retired": index < finished}
        entry |= {"input_sizes": [[elements]], "output_sizes": [[elements]], "input_dtypes": [dtype]}
        entry |= {"output_dtypes": [dtype], "state": "completed" if index < finished else "scheduled"}
        entries += [entry] * (index >= finished or not only_active)
    config = {name: {"name": name, "desc": "undefined", "ranks": str(GROUPS[name])} for name in own}
    return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}


def save(folder, ranks, only_active=False):
    for rank, (calls, finished) in enumerate(ranks):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump(rank, calls, finished, only_active), 2))
    return folder


def rank_1_absent():
    """Rank 0 waits for it in their pair, and so sends nothing to rank 2. Rank 3 waits for its message."""
    return [(routine(0), 8), (routine(1, 2), 8), (routine(2), 9), (routine(3), 9)]


def changed(rank, **calls):
    own = routine(rank)
    for position, call in calls.items():
        own[int(position[2:])] = call
    return own


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize(
    ("ranks", "culprits", "reason"),
    [
        (rank_1_absent(), (1,), "never_arrived"),
        ([(routine(0), 12), (routine(1), 10), (routine(2), 13), (routine(3), 13)], (1,), "stopped_completing"),
        (
            [(changed(rank, at10=("0", "all_reduce", 100 + (rank == 2), "Float")), 10) for rank in range(4)],
            (2,),
            "size_mismatch",
        ),
        (
            [(changed(rank, at10=("0", "all_reduce", 100, "Half" if rank else "Int")), 10) for rank in range(4)],
            (0,),
            "dtype_mismatch",
        ),
        (
            [*((routine(rank), 10) for rank in range(3)), (changed(3, at10=("0", "reduce", 100, "Float")), 10)],
            (3,),
            "kind_mismatch",
        ),
        (
            [*((routine(rank), 10) for rank in range(3)), (changed(3, at10=routine(3)[11], at11=routine(3)[10]), 10)],
            (3,),
            "wrong_order",
        ),
    ],
)
def test_each_reason(tmp_path, ranks, culprits, reason, only_active):
    result = rankwise.hang(save(tmp_path, ranks, only_active))
    assert (result.culprits, [cause.reason for cause in result.causes]) == (culprits, [reason])


def test_nobody_is_blamed_where_all_arrived_or_all_finished(tmp_path):
    stalled = rankwise.hang(save(tmp_path, [(routine(rank), 10) for rank in range(4)]))
    assert (stalled.culprits, "every member arrived at all_reduce 5" in stalled.verdict) == ((), True)
    assert rankwise.hang(save(tmp_path, [(routine(rank), 16) for rank in range(4)])).verdict.startswith("No hang")


@pytest.mark.parametrize("content", [None, b"", b"\x80\x02}(X\x07\x00\x00\x00entries"])
def test_a_missing_empty_or_cut_dump_is_evidence(tmp_path, content):
    path = save(tmp_path, rank_1_absent()) / "nccl_trace_rank_1"
    path.unlink() if content is None else path.write_bytes(content)
    result = rankwise.hang(tmp_path)
    assert (result.culprits, result.causes[0].reason, result.missing_ranks) == ((1,), "no_dump", (1,))


def test_a_missing_dump_is_not_blamed_where_another_rank_explains_all(tmp_path):
    ranks = [(routine(rank), 10) for rank in range(3)] + [(routine(3)[:10], 10)]
    (save(tmp_path, ranks) / "nccl_trace_rank_0").unlink()
    result = rankwise.hang(tmp_path)
    assert (result.culprits, "rank 0, which may be at fault too" in result.warnings[0]) == ((3,), True)


def test_damage_in_collective_records_is_told(tmp_path):
    long_runs.write(long_runs.Run(ranks=2, steps=2), tmp_path)
    with (tmp_path / "collectives/rank1_collectives.jsonl.gz").open("ab") as file:
        file.write(gzip.compress(b'{"type": "call", "kind\n'))
    (warning,) = rankwise.hang(tmp_path).warnings
    assert warning.endswith("rank1_collectives.jsonl.gz has 1 damaged passage, left out.")


def test_one_dump_of_many_is_too_little(tmp_path):
    result = rankwise.hang(save(tmp_path, rank_1_absent()) / "nccl_trace_rank_2")
    assert (result.culprits, result.verdict[:19]) == ((), "Too little evidence")


def test_a_finished_batchs_entries_are_not_taken_for_waits(tmp_path):
    for rank, (calls, finished) in enumerate(rank_1_absent()):
        content = dump(rank, calls, finished)
        for entry in [each for each in content["entries"] if each["is_p2p"]]:
            content["entries"].append(entry | {"profiling_name": "nccl:coalesced"})
            entry |= {"state": "scheduled", "retired": False}
        (tmp_path / f"dump{rank}.json.gz").write_bytes(gzip.compress(json.dumps(content, indent=1).encode("utf-16")))
    assert rankwise.hang(tmp_path).culprits == (1,)


def with_uneven_call(content, position, piece, whole, sizes, keeps_whole=True):
    """Turns one of the world's calls into what NCCL's group records for a list of tensors of different sizes."""
    entry = content["entries"][position]
    unchanging = entry | {"profiling_name": f"nccl:{piece}", "state": "scheduled", "retired": False}
    pieces = [unchanging | {"input_sizes": [[size]], "output_sizes": [[size]]} for size in sizes]
    ending = entry | {"profiling_name": f"nccl:{whole}", "input_sizes": [], "output_sizes": []}
    content["entries"][position : position + 1] = pieces + [ending] * keeps_whole
    return pickle.dumps(content, 2)


UNEVEN_CALLS = [
    ("_broadcast_oop", "ALLGATHER_coalesced", "all_gather"),
    ("_reduce_oop", "REDUCE_SCATTER_coalesced", "reduce_scatter"),
    ("_broadcast_oop", "coalesced", "all_gather"),
    ("all_reduce", "coalesced", "all_reduce"),
]


@pytest.mark.parametrize("keeps_whole", [True, False])
@pytest.mark.parametrize(("piece", "whole", "kind"), UNEVEN_CALLS)
def test_a_finished_coalesced_collective_changes_nothing(tmp_path, piece, whole, kind, keeps_whole):
    for rank, (calls, finished) in enumerate(rank_1_absent()):
        content = with_uneven_call(dump(rank, calls, finished), 2, piece, whole, [3, 5, 1, 2], keeps_whole)
        (tmp_path / f"dump{rank}").write_bytes(content)
    assert [(cause.ranks, cause.reason) for cause in rankwise.hang(tmp_path).causes] == [((1,), "never_arrived")]


@pytest.mark.parametrize(("piece", "whole", "kind"), UNEVEN_CALLS)
def test_a_stuck_coalesced_collective_is_one_call_of_the_whole_size(tmp_path, piece, whole, kind):
    for rank in range(4):
        sizes = [3, 5, 1, 9 if rank == 2 else 2]
        (tmp_path / f"dump{rank}").write_bytes(with_uneven_call(dump(rank, routine(rank), 10), 10, piece, whole, sizes))
    (cause,) = rankwise.hang(tmp_path).causes
    assert (cause.ranks, cause.reason) == ((2,), "size_mismatch")
    assert (cause.collective.kind, cause.collective.size_bytes) == (kind, 18 * 4)


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("all_reduce_barrier", []),
        ("all_reduce", [{"filename": "/env/torch/distributed/distributed_c10d.py", "line": 3696, "name": "barrier"}]),
    ],
)
def test_nccls_barrier_is_named_a_barrier(tmp_path, name, frames):
    for rank in range(4):
        content = dump(rank, routine(rank, 2) + [("0", name, 1, "Float")] * (rank != 3), 8)
        content["entries"][-1]["frames"] = frames * (rank != 3)
        (tmp_path / f"dump{rank}").write_bytes(pickle.dumps(content, 2))
    assert rankwise.hang(tmp_path).verdict.startswith("Rank 3 never arrived at barrier 5 ")


def test_the_command(cli, tmp_path):
    (save(tmp_path, rank_1_absent()) / "job_7.log").write_text("noise")
    assert json.loads(cli("hang", tmp_path, "--json").stdout)["culprits"] == [1]
    assert cli("hang", tmp_path).stdout.startswith("Rank 1 never arrived at all_gather 3 of group 1 (ranks 0 and 1)")
    refused = cli("hang", tmp_path / "job_7.log")
    assert (refused.returncode, "TORCH_NCCL_DUMP_ON_TIMEOUT" in refused.stderr) == (2, True)
    (tmp_path / "again").mkdir()
    save(tmp_path / "again", [(routine(rank, 1), 4) for rank in range(4)])
    assert "different dumps" in cli("hang", tmp_path).stderr


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 5])
def test_no_global_is_ever_loaded(tmp_path, protocol):
    content = pickle.dumps({"entries": [Planted(str(tmp_path / "made"))]}, protocol)
    (save(tmp_path, rank_1_absent()) / "nccl_trace_rank_1").write_bytes(content)
    assert "more than plain data" in rankwise.hang(tmp_path).warnings[0]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("data", [b"\x80\x02Nr\xff\xff\xff\x7f.", b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns."])
def test_a_pickle_that_would_exhaust_memory_or_the_stack_is_refused(data):
    with pytest.raises(NotPlainError):
        load_plain(data)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3), st.booleans())
def test_a_damaged_dump_never_gives_a_traceback(tmp_path_factory, flips, as_json):
    folder = save(tmp_path_factory.mktemp("damaged"), rank_1_absent())
    content = dump(0, routine(0), 8)
    data = bytearray(json.dumps(content).encode() if as_json else pickle.dumps(content, 2))
    for position, value in flips:
        data[position % len(data)] = value
    (folder / "nccl_trace_rank_0").write_bytes(data)
    assert rankwise.hang(folder).verdict


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
@pytest.mark.parametrize("without", [None, 0, 1])
@pytest.mark.parametrize(
    ("name", "culprits", "reason"),
    [("gpu_error_1st", (12, 14), "stopped_completing"), ("lock_gil_1st", (9, 14), "never_arrived")],
)
def test_published_hangs(tmp_path, name, culprits, reason, without):
    for path in (PUBLIC / name).glob("_dump_*"):
        if without is None or path.name != f"_dump_{culprits[without]}":
            shutil.copy(path, tmp_path)
    result = rankwise.hang(tmp_path)
    assert (result.culprits, result.causes[0].reason) == (culprits, reason)
