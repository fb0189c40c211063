import gc
import json
import logging
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from rankwise.capture.asking import request_window
from rankwise.records.plan import WindowRequest
from tests.programs import wait_until
from tests.ranks import run_ranks, started
from tests.recorded import named, recorded, step_numbers, trace


def listen():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("rankwise").addHandler(handler)
    return said


def loop(rank, folder, count, options):
    said = listen()
    with rankwise.profile(folder, **options) as profile:
        for _ in range(count):
            dist.all_reduce(torch.ones(4) + rank)
            profile.step()
    return said


def test_windows_repeat_and_the_last_keeps_its_whole_steps(tmp_path):
    assert run_ranks(loop, 2, tmp_path, 14, {"skip": 2, "steps": 3, "every": 5}) == [[], []]
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert files == [f"iteration_{first}/rank{rank}_trace.json.gz" for first in (12, 2, 7) for rank in (0, 1)]
    assert [step_numbers(trace(tmp_path, 1, first)) for first in (2, 7, 12)] == [[2, 3, 4], [7, 8, 9], [12, 13]]
    assert rankwise.analyze(tmp_path).steps == 8


def long_then_short(_, folder):
    with rankwise.profile(folder, skip=1, steps=2) as profile:
        for seconds in (0, 0.3, 0):
            time.sleep(seconds)
            torch.ones(1)
            profile.step()


def test_a_short_last_step_is_a_step(tmp_path):
    run_ranks(long_then_short, 1, tmp_path)
    assert rankwise.analyze(tmp_path).steps == 2


def test_too_few_steps_are_explained(tmp_path):
    ((said,),) = run_ranks(loop, 1, tmp_path, 4, {})
    assert "the job took 4 steps, and the first 5 are skipped" in said
    assert not list(tmp_path.iterdir())


def test_a_second_run_moves_the_first_aside(tmp_path):
    run_ranks(loop, 3, tmp_path, 4, {"skip": 0, "steps": 2})
    said = run_ranks(loop, 2, tmp_path, 4, {"skip": 1, "steps": 3})[0]
    assert "held an earlier run" in said[0]
    assert [rankwise.analyze(each).world_size for each in (tmp_path, tmp_path / ".earlier" / "1")] == [2, 3]


@pytest.mark.parametrize(
    "options", [{"skip": -1}, {"steps": 0}, {"steps": 1.5}, {"steps": 4, "every": 4}, {"memory": True, "threads": True}]
)
def test_a_plan_that_cannot_work_is_refused_at_once(options):
    with pytest.raises(rankwise.RankwiseError):
        rankwise.profile("traces", **options)


def collecting(rank, folder):
    os.environ |= {"NCCL_ALGO": "Tree" if rank else "Ring", "HSA_NO_SCRATCH_RECLAIM": "1", "NCCL_NET_TOKEN": "secret"}
    gc.collect()
    gc.freeze()
    litter = [[] for _ in range(2_000_000 * rank)]
    with rankwise.profile(folder, skip=3, steps=6) as profile:
        for _ in range(9):
            time.sleep(0.01)
            gc.collect()
            dist.all_reduce(torch.ones(1))
            profile.step()
    return len(litter)


def test_what_the_analysis_would_have_to_guess_is_recorded(tmp_path):
    run_ranks(collecting, 2, tmp_path)
    facts = trace(tmp_path, 1)["rankwise"]
    assert (facts["versions"]["torch"], facts["settings"]["HSA_NO_SCRATCH_RECLAIM"]) == (torch.__version__, "1")
    assert "secret" not in json.dumps(facts)
    result = rankwise.analyze(tmp_path)
    assert (result.findings[0].ranks, result.findings[0].cause) == ((1,), "gc")
    assert 0.3 < result.unprofiled_step_us / result.step_us < 3
    assert "The ranks differ in NCCL_ALGO: Ring on rank 0; Tree on rank 1." in result.warnings
    assert result.ranks[0].host == os.uname().nodename


def with_helper(_, folder, options):
    with ThreadPoolExecutor(1) as pool, rankwise.profile(folder, skip=1, steps=2, **options) as profile:
        for _ in range(3):
            pool.submit(torch.ones(3).cumsum, 0).result()
            dist.all_reduce(torch.ones(5))
            profile.step()


@pytest.mark.parametrize(
    ("option", "details"),
    [
        ("", []),
        ("shapes", ["shapes"]),
        ("stacks", ["stacks"]),
        ("memory", ["stacks", "memory"]),
        ("threads", ["threads"]),
    ],
)
def test_each_option_adds_only_its_details(tmp_path, option, details):
    if option == "threads" and torch.__version__ < "2.7":
        pytest.skip("this PyTorch profiles one thread")
    run_ranks(with_helper, 1, tmp_path, {option: True} if option else {})
    events = (loaded := trace(tmp_path, 0))["traceEvents"]
    present = {
        "shapes": any("Input Dims" in each.get("args", {}) for each in events),
        "stacks": any("test_profiler.py" in each["name"] for each in events),
        "memory": any(each["name"] == "[memory]" for each in events),
        "threads": len(named(loaded, "aten::cumsum")) == 2,
    }
    assert [name for name, found in present.items() if found] == details
    assert [len(each["args"]["comms_id"]) for each in named(loaded, ("c10d::", "gloo:"))] == [16] * 4


def in_trouble(rank, folder, trouble):
    if trouble == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    else:
        folder.write_text("not a folder")
    return loop(rank, folder, 30, {"skip": 1, "steps": 10, "every": 12})


def test_a_folder_that_cannot_be_made_warns_and_training_goes_on(tmp_path):
    ((first, *_),) = run_ranks(in_trouble, 1, tmp_path / "out", "file")
    assert "Cannot save the trace from step 1" in first


def test_a_full_disk_leaves_no_broken_trace_and_training_goes_on(tmp_path):
    run_ranks(in_trouble, 1, tmp_path, "full")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and path.name != "rank0_trace.json"] == []


def own_profiler(_, folder, at):
    said = listen()
    with rankwise.profile(folder, skip=2, steps=4) as profile:
        for step in range(8):
            if step == at:
                (own := torch.profiler.profile()).start()
            torch.ones(3).cumsum(0)
            if step == at + 2:
                own.stop()
            profile.step()
    return said, sum(event.name == "aten::cumsum" for event in own.events())


@pytest.mark.parametrize(("at", "words"), [(0, "passed over"), (1, "cut short"), (4, "cut short")])
def test_the_jobs_own_profiler_has_the_right_of_way(tmp_path, at, words):
    ((said, seen),) = run_ranks(own_profiler, 1, tmp_path, at)
    assert (words in said[0], seen) == (True, 3)


def own_profiler_warms_up(_, folder, wait, warmup):
    schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule) as own, rankwise.profile(folder, skip=3, steps=2, every=10) as ours:
        for _ in range(16):
            torch.ones(3).cumsum(0)
            own.step()
            ours.step()
    return sum(event.name == "aten::cumsum" for event in own.events())


@pytest.mark.parametrize(("wait", "warmup"), [(0, 6), (1, 4)])
def test_no_window_opens_while_the_jobs_own_profiler_warms_up(tmp_path, wait, warmup):
    assert run_ranks(own_profiler_warms_up, 1, tmp_path, wait, warmup) == [3]
    assert step_numbers(trace(tmp_path, 0)) == [13, 14]


def emits_ranges(_, folder, enabled):
    with rankwise.profile(folder, skip=1, steps=5) as profile:
        for step in range(8):
            with torch.autograd.profiler.emit_itt(enabled=enabled and step == 3):
                torch.ones(3).cumsum(0)
            profile.step()


@pytest.mark.skipif(not torch.profiler.itt.is_available(), reason="this PyTorch was built without ITT")
@pytest.mark.parametrize(("enabled", "steps"), [(True, [1, 2]), (False, [1, 2, 3, 4, 5])])
def test_a_window_makes_way_for_the_ranges_of_another_tool(tmp_path, enabled, steps):
    run_ranks(emits_ranges, 1, tmp_path, enabled)
    assert step_numbers(trace(tmp_path, 0)) == steps


def until_traced(rank, folder):
    with rankwise.profile(folder, on_request=True) as profile:
        done = torch.zeros(1)
        while not done:
            time.sleep(0.005 * (rank + 1))
            dist.all_reduce(done.fill_(len(list(folder.glob("*/rank*.gz"))) == 6))
            profile.step()


def test_a_request_starts_the_same_steps_on_all_ranks(tmp_path):
    with started(until_traced, 3, tmp_path) as (_, pipes):
        windows = [request_window(tmp_path, WindowRequest(steps), 60) for steps in (3, 2)]
        assert [pipe.poll(60) and pipe.recv() for pipe in pipes] == [(True, None)] * 3
    assert [len(window) for window in windows] == [3, 2]
    for window in windows:
        assert [step_numbers(trace(tmp_path, rank, window.start)) for rank in range(3)] == [list(window)] * 3


def test_a_request_on_a_job_that_has_ended_is_refused_at_once(tmp_path):
    run_ranks(loop, 1, tmp_path / "idle", 4, {"on_request": True})
    run_ranks(loop, 1, tmp_path / "traced", 4, {"skip": 1, "steps": 2})
    (killed := tmp_path / "killed").mkdir()
    (killed / ".running").touch()
    os.utime(killed / ".running", (time.time() - 60,) * 2)
    for name in ("idle", "traced", "killed"):
        with pytest.raises(rankwise.RankwiseError, match="it has ended"):
            request_window(tmp_path / name, WindowRequest(), timeout_s=0)


def repeats_until_stacks(rank, folder):
    model = nn.Linear(2, 2)
    optimiser, done = torch.optim.SGD(model.parameters()), torch.zeros(1)
    while not done:
        time.sleep(0.02)
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(done.fill_((folder / "enough").exists()))
        optimiser.step()


@pytest.mark.parametrize(
    "options", [{}, {"every": 30, "threads": torch.__version__ >= "2.7"}, {"collectives_only": True}]
)
def test_any_recorded_job_takes_a_request_for_more_detail(tmp_path, options):
    with started(recorded, 2, partial(repeats_until_stacks, folder=tmp_path), tmp_path, options) as (_, pipes):
        wait_until((tmp_path / ".running").exists)
        window = request_window(tmp_path, WindowRequest(3, shapes=True, stacks=True, memory=True), 60)
        wait_until(lambda: len(list(tmp_path.glob(f"iteration_{window.start}/rank*.gz"))) == 2)
        (tmp_path / "enough").touch()
        assert [pipe.poll(60) and pipe.recv() for pipe in pipes] == [(True, None)] * 2
    for rank in range(2):
        events = (loaded := trace(tmp_path, rank, window.start))["traceEvents"]
        assert step_numbers(loaded) == list(window)
        assert any("Input Dims" in event.get("args", {}) for event in events)
        assert any(event.get("cat") == "python_function" and "module.py" in event["name"] for event in events)
        assert any(event["name"] == "[memory]" for event in events)
    # On a busy machine one rank may pass over a repeating window, so only the one that was asked for must be whole.
    assert rankwise.analyze(tmp_path / f"iteration_{window.start}").collectives.unmatched == 0
