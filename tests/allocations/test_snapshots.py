import gzip
import json
import os
import pickle
import random

import pytest

import rankwise
from rankwise import RankwiseError
from tests.snapshots import MB, Allocator, frames, large_snapshot, save, train
from tests.test_public_traces import TRACES

GB, DATA = 1000 * MB, TRACES.parent
needs_data = pytest.mark.skipif(not (DATA / "memory").exists(), reason="needs the public snapshots")


@pytest.fixture
def read(tmp_path):
    def run(allocator, max_entries=None, **options):
        return rankwise.memory(save(tmp_path / "snapshot.pickle", allocator.snapshot(max_entries)), **options)

    return run


def kinds(result):
    return [finding.kind for finding in result.findings]


def leaking(size, every=1, steps=12, **options):
    allocator = Allocator()
    return train(allocator, steps, each_step=lambda step, at: step % every or allocator.alloc(size, at(25)), **options)


def test_the_peak_is_split_by_category_module_and_line(read):
    result = read(allocator := train(Allocator()))
    (rank,) = result.ranks
    assert rank.peak_bytes == allocator.peak == 198_004_000
    assert {name: size for name, size in rank.by_category.items() if size} == {
        "parameters": 40 * MB,
        "optimizer_state": 80 * MB,
        "activations": 4 * 12 * MB + 3 * 4 * MB + 4000,
        "gradients": 10 * MB,
        "temporaries": 8 * MB,
    }
    assert rank.peak_phase == "backward"
    assert ("/job/model.py:10 in forward", 48 * MB) in [(share.name, share.size_bytes) for share in rank.by_line]
    assert (rank.by_module[0].name, rank.by_module[0].size_bytes) == ("model at train.py:21", 60 * MB)
    assert result.conclusive
    assert result.verdict.endswith("No leak shows in 7 steps.")


@pytest.mark.parametrize("seed", range(5))
def test_a_history_that_was_cut_short_has_the_peak_of_what_is_left(read, seed):
    chance, allocator, levels = random.Random(seed), Allocator(), {}
    for _ in range(300):
        if allocator.live and chance.random() < 0.45:
            allocator.free(chance.choice(list(allocator.live)))
        else:
            allocator.alloc(chance.randrange(1, 9) * 512)
        levels[len(allocator.events)] = sum(size for size, _ in allocator.live.values())
    cut = chance.choice(list(levels)[:-1])
    result = read(allocator, len(allocator.events) - cut)
    assert result.peak_bytes == max(level for end, level in levels.items() if end >= cut)
    assert result.ranks[0].unattributed_bytes == result.peak_bytes
    assert not result.conclusive


def test_with_no_history_the_state_is_given_and_no_all_clear(tmp_path):
    snapshot = train(Allocator()).snapshot()
    for content in ({"segments": snapshot["segments"], "device_traces": [[]]}, snapshot["segments"]):
        result = rankwise.memory(save(tmp_path / "state.pickle", content))
        assert result.peak_bytes == 160 * MB
        assert result.ranks[0].by_category["optimizer_state"] == 80 * MB
        assert "has no history" in result.verdict
        assert not result.conclusive


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize(("every", "steps"), [(1, 6), (1, 40), (3, 30), (25, 200)])
def test_a_leak_has_its_line_its_pace_and_the_steps_left(read, annotated, every, steps):
    allocator = leaking(2 * MB * every, every, steps, annotated=annotated)
    (leak,) = read(allocator, capacity=allocator.peak + 200 * MB).findings
    assert (leak.kind, leak.ranks, leak.line) == ("leak", (0,), "/job/train.py:25 in main")
    assert leak.bytes_per_step == pytest.approx(2 * MB, rel=0.1)
    assert leak.steps_left == pytest.approx(100, rel=0.1)


def test_a_leak_that_begins_late_has_its_own_pace(read):
    allocator = Allocator()
    train(allocator, 30, each_step=lambda step, at: step >= 20 and allocator.alloc(MB, at(25)))
    assert read(allocator).findings[0].bytes_per_step == MB


@pytest.mark.parametrize("seed", range(8))
def test_a_leak_shows_beside_outputs_of_varying_size_and_a_replaced_buffer_does_not(read, seed):
    chance = random.Random(seed)
    for is_leak in (True, False):
        allocator, outputs = Allocator(), []
        buffer = [allocator.alloc(2 * MB, frames("/job/train.py:3:main")) for _ in range(20)]

        def hold(step, at, allocator=allocator, outputs=outputs, buffer=buffer, is_leak=is_leak):
            outputs.append(allocator.alloc(chance.randrange(1, 30) * MB, at(25)))
            allocator.free(*outputs[-2:-1], *([] if is_leak else [buffer[step]]))
            allocator.alloc(2 * MB, at(26))

        assert ("leak" in kinds(read(train(allocator, 8, each_step=hold)))) == is_leak


def test_a_rank_that_cannot_be_read_is_in_the_verdict(tmp_path):
    whole = save(tmp_path / "rank0.pickle", train(Allocator()).snapshot()).read_bytes()
    for damaged in (whole[:-20], b""):
        (tmp_path / "rank1.pickle").write_bytes(damaged)
        result = rankwise.memory(tmp_path)
        assert result.verdict.endswith("That leaves out rank1.pickle, which could not be read.")
        assert not result.conclusive


def test_names_with_no_rank_may_be_of_steps_or_of_devices(tmp_path):
    for number in (4, 5):
        save(tmp_path / "steps" / f"snapshot_step{number}.pkl", train(Allocator()).snapshot())
        save(tmp_path / "devices" / f"gpu{number}_step100.pkl", train(Allocator(number)).snapshot())
    assert [rank.rank for rank in rankwise.memory(tmp_path / "steps").ranks] == [0]
    assert [rank.rank for rank in rankwise.memory(tmp_path / "devices").ranks] == [4, 5]


def test_a_tensor_that_is_extended_in_each_step_leaks(read):
    allocator, held = Allocator(), []

    def extend(step, at):
        held.append(allocator.alloc((step + 1) * MB, at(26)))
        allocator.free(*held[-2:-1])

    leak = read(train(allocator, 10, each_step=extend)).findings[0]
    assert (leak.kind, leak.bytes_per_step) == ("leak", MB)


@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize("healthy", ["bounded", "fading", "once", "tiny", "cleared"])
def test_what_grows_only_at_first_is_no_leak(read, healthy, annotated):
    allocator, cache = Allocator(), []

    def grow(step, at):
        size = {"bounded": 5 * MB, "fading": 20 * MB >> step, "once": 30 * MB * (step == 9), "tiny": 4, "cleared": MB}[
            healthy
        ]
        cache.extend([allocator.alloc(size, at(25))] if size else [])
        if healthy == "bounded" and len(cache) > 6:
            allocator.free(cache.pop(0))
        while healthy == "cleared" and step == 5 and cache:
            allocator.free(cache.pop())

    assert "leak" not in kinds(read(train(allocator, 11, each_step=grow, annotated=annotated)))


def test_the_layers_of_one_pass_are_no_steps(read):
    allocator = train(Allocator(), steps=1, layers=32, annotated=False)
    for entries in (None, 300, 100):
        result = read(allocator, entries)
        assert result.ranks[0].steps == 0
        assert "leak" not in kinds(result)


def test_each_cause_of_running_out(read):
    def cause(allocator, size, free, **options):
        allocator.fail(size, free, frames("/job/train.py:40:main"))
        result = read(allocator, **options)
        finding = result.findings[0]
        assert (finding.kind, finding.line, finding.requested_bytes) == (
            "out_of_memory",
            "/job/train.py:40 in main",
            size,
        )
        assert result.verdict.startswith("Rank 0 ran out of memory, asking for")
        return finding.cause

    assert cause(train(Allocator()), 50 * MB, 40 * MB) == "live_tensors"
    assert cause(train(Allocator()), 50 * MB, 40 * MB, capacity="210MB") == "live_tensors"
    assert cause(train(Allocator()), 50 * MB, 40 * MB, capacity="1GB") == "outside_allocator"
    assert cause(train(Allocator()), 50 * MB, 10 * GB) == "limit"
    assert cause(train(Allocator()), 50 * GB, 10 * GB) == "oversized_request"
    assert cause(leaking(20 * MB), 50 * MB, 45 * MB) == "leak"
    fragmented = Allocator()
    for _ in range(20):
        fragmented.split_segment(60 * MB, 40 * MB)
    assert cause(fragmented, 50 * MB, MB) == "fragmentation"


def test_cached_memory_is_no_fragmentation_unless_the_allocator_grows_beside_it(read):
    growing = Allocator()
    for turn in range(1, 9):
        growing.free(growing.alloc(turn * 100 * MB))
    result = read(growing)
    assert [(finding.kind, finding.size_bytes) for finding in result.findings] == [("fragmentation", 2800 * MB)]
    assert result.fixes[-1].kind == "expandable_segments"
    assert result.fixes[-1].predicted_peak_bytes == pytest.approx(800 * MB, rel=0.1)
    cached = Allocator()
    cached.free(cached.alloc(GB))
    cached.alloc(MB)
    assert kinds(read(cached)) == kinds(read(cached, 2)) == []


def test_fixes_match_reruns(read):
    recorded = train(Allocator(), batch=8)
    checkpointed = read(recorded, checkpoint="model at model.py:30").fixes[0]
    assert checkpointed.predicted_peak_bytes == train(Allocator(), batch=8, checkpoint=True).peak
    assert read(recorded, batch_scale=0.25).fixes[0].predicted_peak_bytes == train(Allocator(), batch=2).peak
    assert read(recorded, shard_optimizer=4).fixes[0].saved_bytes == 60 * MB
    largest = read(recorded, capacity="500MB", micro_batch=8).largest_micro_batch.size
    assert train(Allocator(), batch=largest).peak < 500 * MB < train(Allocator(), batch=largest + 4).peak


def test_a_change_with_nothing_to_act_on_is_refused(read):
    with pytest.raises(RankwiseError, match=r"No module is called Block\. .* model at model\.py:30"):
        read(train(Allocator()), checkpoint="Block")
    with pytest.raises(RankwiseError, match="No linear layer"):
        read(train(Allocator()), linear_cross_entropy=True)
    with pytest.raises(RankwiseError, match="with its unit"):
        read(train(Allocator()), capacity="80")


def test_ranks_are_compared_and_share_their_findings(tmp_path):
    for rank in range(4):
        allocator = leaking(MB) if rank in (0, 1) else train(Allocator(rank), batch=4)
        save(tmp_path / "leaks" / f"rank{rank}_snapshot.pickle", allocator.snapshot())
        save(tmp_path / "uneven" / f"dump_{rank}.pickle", train(Allocator(), batch=12 if rank == 2 else 4).snapshot())
    assert [(finding.kind, finding.ranks) for finding in rankwise.memory(tmp_path / "leaks").findings] == [
        ("leak", (0, 1))
    ]
    (uneven,) = rankwise.memory(tmp_path / "uneven", workers=2).findings
    assert (uneven.kind, uneven.ranks, uneven.line) == ("uneven_memory", (2,), "/job/model.py:10 in forward")


def test_separate_runs_are_not_taken_for_ranks_and_can_be_compared(tmp_path):
    for name, batch in (("before", 8), ("after", 4)):
        save(tmp_path / "flat" / f"{name}.pickle", snapshot := train(Allocator(), batch=batch).snapshot())
        save(tmp_path / "nested" / name / "rank0.pickle", snapshot)
    for folder in ("flat", "nested"):
        with pytest.raises(rankwise.MixedJobsError, match="--against"):
            rankwise.memory(tmp_path / folder)
    result = rankwise.memory(tmp_path / "nested/after", against=tmp_path / "nested/before")
    assert result.verdict.startswith(
        "The peak fell by 68.0 MB (26%), from 266 MB to 198 MB. The largest change is in activations"
    )


def test_every_device_of_a_process_is_examined(tmp_path):
    first, second = train(Allocator(), batch=16).snapshot(), Allocator(1)
    second = train(second, each_step=lambda _, at: second.alloc(MB, at(25))).snapshot()
    both = first | {
        "segments": first["segments"] + second["segments"],
        "device_traces": [first["device_traces"][0], second["device_traces"][1]],
    }
    both["external_annotations"] += second["external_annotations"]
    result = rankwise.memory(save(tmp_path / "both.pickle", both))
    assert result.findings[0].bytes_per_step == MB
    assert result.ranks[0].device == "cuda:0"
    assert list(result.ranks[0].device_peaks_bytes) == ["cuda:0", "cuda:1"]
    assert "rank 0 (cuda:1)" in result.verdict


@pytest.mark.parametrize("shares_lists", [False, True])
def test_a_large_snapshot_reads_as_a_small_one_does(tmp_path, shares_lists):
    path = save(tmp_path / "large.pickle", large_snapshot(5 * MB, shares_lists), protocol=5)
    (packed := tmp_path / "large.pickle.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    for result in map(rankwise.memory, (path, packed)):
        assert result.peak_bytes == train(Allocator(), 3, layers=32).peak
        assert result.conclusive
        assert "leak" not in kinds(result)


@pytest.mark.parametrize("padding", [0, 3 * MB])
def test_no_code_runs_from_a_pickle(tmp_path, padding):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RankwiseError, match="more than plain data"):
        rankwise.memory(save(tmp_path / "snapshot.pickle", {"padding": b"x" * padding, "segments": [Runs()]}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("seed", range(60))
def test_a_damaged_snapshot_gets_an_answer_or_a_message(tmp_path, seed):
    chance, allocator = random.Random(seed), leaking(MB, steps=5, layers=2)
    allocator.fail(GB, MB)
    snapshot = allocator.snapshot()
    for _ in range(chance.choice((1, 1, 10))):
        holders = [snapshot, chance.choice(allocator.events), chance.choice(allocator.annotations)]
        if (
            isinstance(snapshot["segments"], list)
            and snapshot["segments"]
            and isinstance(snapshot["segments"][0], dict)
        ):
            holders.append(snapshot["segments"][0])
        holder = chance.choice(holders)
        holder[chance.choice(list(holder))] = chance.choice(
            [None, -1, 0, 2**70, "text", [], [[]], {}, float("nan"), [None]]
        )
    data = pickle.dumps(snapshot)
    (path := tmp_path / "snapshot.pickle").write_bytes(data[: chance.randrange(len(data))] if seed % 10 == 0 else data)
    try:
        result = rankwise.memory(path)
    except RankwiseError as error:
        result = str(error)
    assert "snapshot.pickle is left out" in result if isinstance(result, str) else result.peak_bytes >= 0


def test_the_command_prints_text_or_json_and_no_escape_from_a_file(tmp_path, cli):
    allocator = Allocator()
    stack = frames("/job/\x1b[2Jtrain.py:25:main")
    path = save(
        tmp_path / "snapshot.pickle", train(allocator, each_step=lambda *_: allocator.alloc(MB, stack)).snapshot()
    )
    text = cli("memory", path, "--verbose").stdout
    assert text.startswith("Memory leaks on rank 0, by 1.0 MB a step, from ?[2Jtrain.py:25 in main.")
    printed = json.loads(cli("memory", path, "--json").stdout)
    assert (printed["ranks"][0]["rank"], printed["ranks"][0]["peak_bytes"]) == (0, allocator.peak)
    assert printed["findings"][0]["bytes_per_step"] == MB
    missing = cli("memory", "examples/slow_loader")
    assert missing.returncode == 2
    assert "had no memory recorded. Run the job under rankwise record --memory" in missing.stderr


@needs_data
@pytest.mark.parametrize(
    ("name", "peak_bytes"),
    [("cross-entropy-vanilla", 1_048_584_196), ("cross-entropy-liger", 262_163_464), ("mosaic", 2_255_398_598)],
)
def test_the_peaks_of_public_snapshots(name, peak_bytes):
    result = rankwise.memory(DATA / "memory" / f"{name}.pickle")
    assert result.peak_bytes == peak_bytes
    assert kinds(result) == []


@needs_data
def test_a_public_job_that_ran_out():
    result = rankwise.memory(DATA / "memory/torchtitan-exit")
    (finding,) = result.findings
    assert (finding.ranks, finding.cause) == ((0, 1, 2, 3), "live_tensors")
    assert (finding.requested_bytes, finding.free_bytes) == (4_202_692_608, 4_028_760_064)
    assert (finding.live_bytes, finding.reserved_bytes) == (36_227_688_704, 37_073_453_056)
    assert result.ranks[0].before_history_bytes == 4_016_179_200
    assert all(fix.upper_bound for fix in result.fixes)


@needs_data
def test_public_traces_that_show_little_claim_little():
    serving = rankwise.memory(TRACES / "tracelens-graph-capture/capture-sglang.json.gz")
    assert (serving.peak_bytes, serving.largest_micro_batch) == (151_821_681_664, None)
    assert rankwise.memory(TRACES / "kineto-2021").verdict.startswith("What was allocated during the recording")
    with pytest.raises(RankwiseError, match="allocates only on the host"):
        rankwise.memory(TRACES / "tracelens-allocator-stall")
