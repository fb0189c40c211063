import copy
import ctypes
import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from rankwise.comms import AllReduceError, RowParallelLinear, all_reduce, all_reduce_path
from rankwise.comms.fused import devices
from tests.gpus import needs_two_ranks, take_gpu
from tests.ranks import run_ranks, started
from tests.recorded import log_lines, named, trace

# The tensor's shape and the bias's. They cross chunks, blocks and the size from which ranks share the summing.
SHAPES = [
    ((), ()),
    ((0, 5), (5,)),
    ((3, 7), None),
    ((3, 7), (7,)),
    ((3, 7), (3, 1)),
    ((2, 5, 3), (1, 5, 3)),
    ((9001,), (1,)),
    ((211, 1301), (1301,)),
    ((300_007,), (300_007,)),
    ((131_073,), None),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """Once, and not by every rank at the same time."""
    import rankwise.comms.fused.kernel  # noqa: F401


def inputs(shape, bias_shape, dtype, ranks):
    generator = torch.Generator().manual_seed(7)
    parts = [(torch.randn(shape, generator=generator) * 100).to(dtype) for _ in range(ranks)]
    return parts, None if bias_shape is None else torch.randn(bias_shape, generator=generator).to(dtype)


def every_case(rank, path):
    os.environ["RANKWISE_ALL_REDUCE"] = path if rank == 1 else ""
    ranks, results = dist.get_world_size(), []
    for dtype in DTYPES:
        assert all_reduce_path(torch.ones(1, dtype=dtype)).name == path
        for index, (shape, bias_shape) in enumerate(SHAPES):
            parts, bias = inputs(shape, bias_shape, dtype, ranks)
            bias = bias.float() / 3 if bias is not None and index % 2 else bias
            exact = sum(part.double() for part in parts) + (0 if bias is None else bias.double())
            in_order = sum((part.float() for part in parts[1:]), parts[0].float())
            own = parts[rank].clone()
            if len(shape) == 2 and rank % 2:
                own = own.t().contiguous().t()
            assert all_reduce(own, bias) is own
            torch.testing.assert_close(own.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)
            if path == "shared_memory":
                assert torch.equal(own, (in_order if bias is None else in_order + bias).to(dtype)), (shape, dtype)
            results.append(own.float().numpy().tobytes())
    assert all_reduce(torch.full((3,), 2**40), torch.tensor(1)).tolist() == [ranks * 2**40 + 1] * 3
    return results


@pytest.mark.parametrize(
    ("ranks", "path"),
    [(1, "backend"), (2, "shared_memory"), (3, "shared_memory"), (5, "shared_memory"), (3, "backend")],
)
def test_every_rank_gets_the_same_right_bits(ranks, path):
    first, *others = run_ranks(every_case, ranks, path)
    assert all(other == first for other in others)


def every_half(rank):
    """Each of the 65,536 values, with infinities, NaNs and subnormals, plus a shuffle of the same."""
    for dtype in DTYPES[1:]:
        values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        parts = [values, values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]]
        expected = (parts[0].float() + parts[1].float()).to(dtype)
        torch.testing.assert_close(own := all_reduce(parts[rank].clone()), expected, rtol=0, atol=0, equal_nan=True)
    return own.numpy().tobytes()


def test_16_bit_floats_round_as_pytorch_does():
    first, second = run_ranks(every_half, 2)
    assert first == second


def many_calls(rank):
    pair, generator = dist.new_subgroups(2)[0], torch.Generator().manual_seed(1)
    outsider = dist.new_group([0, 2, 3])
    for number, size in enumerate(torch.randint(0, 20_000, (1500,), generator=generator).tolist()):
        time.sleep(0.06 * (number % 400 == rank))
        assert all_reduce(torch.full((size,), float(number + rank))).eq(4 * number + 6).all()
        assert all_reduce(torch.full((3,), float(rank)), torch.ones(3), pair).eq(2 + 4 * (rank // 2)).all()
    return all_reduce(torch.ones(1), group=outsider).item()


def test_calls_in_quick_turns_on_more_ranks_than_cores_and_on_subgroups():
    assert run_ranks(many_calls, 4) == [3, 1, 3, 3]


def disagreeing(rank, path):
    os.environ["RANKWISE_ALL_REDUCE"] = path
    said = []
    for odd in ((torch.ones(900_000),), (torch.ones(0),), (torch.ones(4).double(),), (torch.ones(4), torch.ones(3))):
        with pytest.raises(AllReduceError) as caught:
            all_reduce(*(odd if rank == 2 else (kept := torch.ones(4),)))
        assert rank == 2 or kept.eq(1).all()
        said.append(str(caught.value))
    with pytest.raises(AllReduceError, match="got a list"):
        all_reduce([torch.ones(1)])
    return said, all_reduce(torch.ones(1)).item()


@pytest.mark.parametrize("path", ["shared_memory", "backend"])
def test_a_mismatch_raises_on_every_rank_and_the_group_lives_on(path):
    results = run_ranks(disagreeing, 3, path)
    for said, after in results:
        assert "ranks 0 and 1 passed 4 elements of torch.float32; rank 2 passed 900,000" in said[0]
        assert ("torch.float64" in said[2], after) == (True, 3)
    assert "rank 2 had a bad argument" in results[0][0][3]
    assert "does not broadcast" in results[2][0][3]


def awkward(rank, path):
    os.environ["RANKWISE_ALL_REDUCE"] = path
    for values in (torch.ones(128, 1024), torch.ones(9, 1024)):
        assert all_reduce(values, values[0]).eq(3).all()
    assert all_reduce(torch.tensor([1j]).conj().imag, torch.tensor([10j]).conj().imag).item() == -12
    assert all_reduce(torch.ones(1), None if rank else torch.ones(1)).item() == 3
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    for bias in (freed, torch.ones(4).to_sparse(), 1.0, torch.ones(4) if rank else None):
        with pytest.raises(AllReduceError):
            all_reduce(torch.ones(4), bias)
    for words, arguments in {
        "passed no bias": (torch.ones(4).double(), torch.ones(4) if rank else None),
        "overlap itself": (torch.ones(4).unfold(0, 2, 1),),
        "cannot sum this dtype": (torch.ones(4).to(torch.float8_e4m3fn),),
        "not a list": (torch.ones(4), None, [0, 1]),
    }.items():
        with pytest.raises(AllReduceError, match=words):
            all_reduce(*arguments)
    assert all_reduce(torch.ones(3, 5)[:, ::2]).eq(2).all()
    loss = (torch.ones(4, requires_grad=True) * (saved := torch.ones(4))).sum()
    assert all_reduce(saved, torch.ones(4)).eq(3).all()
    if path == "shared_memory":
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


@pytest.mark.parametrize("path", ["shared_memory", "backend"])
def test_awkward_biases_and_views(path):
    run_ranks(awkward, 2, path)


def interrupted(rank):
    all_reduce(torch.ones(1))
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            all_reduce(torch.ones(1))
        with pytest.raises(AllReduceError, match="earlier all-reduce"):
            all_reduce(torch.ones(1))
    dist.barrier()


def test_an_interrupted_call_is_never_taken_up_by_the_next():
    run_ranks(interrupted, 2)


def deserted(rank, how):
    all_reduce(torch.ones(1))
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else time.sleep(100)
    said = []
    for _ in range(2):
        with pytest.raises(AllReduceError) as caught:
            all_reduce(torch.ones(1), timeout_s=None if how == "killed" else 0.3 + 100 * rank)
        said.append(str(caught.value))
    return said


@pytest.mark.parametrize(
    ("how", "words"), [("killed", "rank 1 has exited or died"), ("asleep", "timed out after 0.3 s")]
)
def test_a_lost_peer_raises_and_leaves_nothing_behind(how, words):
    with started(deserted, 3, how, timeout_s=1000) as (_, pipes):
        (fine, first), (also_fine, third) = (pipes[rank].recv() if pipes[rank].poll(60) else None for rank in (0, 2))
    assert (fine, also_fine) == (True, True), (first, third)
    assert (words in first[0], "earlier all-reduce" in first[1], "rank 1" in third[0]) == (True, True, True)
    assert not list(Path("/dev/shm").glob("rankwise*"))


def apart(rank, blocked):
    from rankwise.comms.fused import segment

    join = segment._join
    segment._join = lambda path, *rest: None if rank == 2 and path.startswith(blocked) else join(path, *rest)
    group = dist.new_group()
    outcome = all_reduce_path(torch.ones(1), group), all_reduce(torch.ones(1), torch.ones(1), group).item()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    return outcome, "rankwise" in "".join(
        line for line in Path("/proc/self/maps").read_text().split("\n") if "deleted" in line
    )


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
@pytest.mark.parametrize(("blocked", "path"), [("/proc", "shared_memory"), ("/", "backend")])
def test_all_agree_when_one_rank_cannot_reach_the_memory(blocked, path):
    assert [(own.name, total, mapped) for (own, total), mapped in run_ranks(apart, 3, blocked)] == [
        (path, 4, False)
    ] * 3
    assert not list(Path("/dev/shm").glob("rankwise*"))


def layer(rank):
    torch.manual_seed(0)
    whole, features = nn.Linear(11, 5), torch.randn(2, 4, 11)
    part, own = RowParallelLinear.from_linear(whole), features.tensor_split(3, -1)[rank]
    torch.testing.assert_close(part(own), whole(features))
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(part, backend="eager")(own), whole(features))
    with pytest.raises(AllReduceError, match="no gradient"):
        part(own.clone().requires_grad_())
    with pytest.raises(AllReduceError, match="Pass its own part"):
        part(features)
    twin = copy.deepcopy(RowParallelLinear.from_linear(whole, dist.group.WORLD))
    torch.testing.assert_close(twin(own), whole(features))
    with pytest.raises(AllReduceError, match="no member"):
        RowParallelLinear(whole.weight, None, dist.GroupMember.NON_GROUP_MEMBER)


def test_the_row_parallel_layer_equals_the_whole_one():
    run_ranks(layer, 3)


def recorded(rank, folder):
    all_reduce(torch.ones(1))
    with rankwise.record_collectives(folder), rankwise.profile(folder, skip=1, steps=6) as profile:
        for _ in range(7):
            time.sleep(0.01 + 0.05 * rank)
            all_reduce(torch.ones(10), torch.ones(10))
            dist.all_reduce(torch.ones(2))
            profile.step()


def test_the_recorder_and_the_analysis_see_it_like_any_collective(tmp_path):
    run_ranks(recorded, 2, tmp_path)
    calls = [[(each["comms_id"], each["size_bytes"]) for each in log_lines(tmp_path, rank)] for rank in range(2)]
    assert calls[0] == calls[1] and [size for _, size in calls[0]] == [40, 8] * 7
    assert [each["args"]["comms_id"] for each in named(trace(tmp_path, 0), "shm:")] == [
        own for own, _ in calls[0][2::2]
    ]
    result = rankwise.analyze(tmp_path)
    assert (result.findings[0].ranks, result.collectives.matched) == ((1,), 12)
    assert result.findings[0].gain_us == pytest.approx(50_000, rel=0.3)


def with_stand_ins(rank):
    """The GPU paths on CPU tensors, with gloo in the place of the vendors' kernels."""
    group, device = dist.group.WORLD, torch.device("cpu")

    def rccl(source, target, count, dtype, operation, communicator, stream, bias):
        assert (source, dtype, operation, communicator, stream) == (target, 7, 0, 11, 22)
        values, added = (
            torch.frombuffer((ctypes.c_float * count).from_address(at), dtype=torch.float32) for at in (target, bias)
        )
        dist.all_reduce(values)
        values += added
        return 0

    def two_shot(part):
        assert part.numel() % 8 == 0
        dist.all_reduce(part)

    right = [
        lambda *_: devices.build_rccl(rccl, 11, lambda: 22),
        lambda *_: devices.build_symmetric(torch.zeros(1024), two_shot, rank, 2),
    ]
    for build in right:
        candidates = (
            devices.Candidate("on one rank", lambda *_: rank == 0, build, 1),
            devices.Candidate(
                "wrong on one rank",
                lambda *_: True,
                lambda *_: lambda own, added: (dist.all_reduce(own), rank or own.add_(added)),
                1,
            ),
            devices.Candidate("right", lambda *_: True, build, 1),
        )
        path = devices.choose(group, device, candidates)
        parts, bias = inputs((7, 3), (7,), torch.bfloat16, 2)
        path.reduce(own := parts[rank].clone().t(), bias)
        assert path.name == "right"
        torch.testing.assert_close(own, (parts[0].float().t() + parts[1].t() + bias).bfloat16())


def test_a_gpu_path_is_chosen_only_if_it_is_right_on_every_rank():
    run_ranks(with_stand_ins, 2)
    assert "reduce_op, str group_name" in str(torch.ops.symm_mem.two_shot_all_reduce_.default._schema)


def on_gpus(rank, path):
    os.environ["RANKWISE_ALL_REDUCE"] = path
    take_gpu(rank)
    group = dist.new_group(backend="nccl")
    for dtype in DTYPES:
        for shape, bias_shape in SHAPES:
            parts, bias = inputs(shape, bias_shape, dtype, 2)
            result = all_reduce(parts[rank].cuda(), None if bias is None else bias.cuda(), group)
            exact = parts[0].double() + parts[1] + (0 if bias is None else bias)
            torch.testing.assert_close(result.cpu().double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)
    assert path or all_reduce_path(result, group).name == "backend"


@pytest.mark.gpu
@needs_two_ranks
@pytest.mark.parametrize("path", ["", "fused"])
def test_on_gpus(path):
    run_ranks(on_gpus, 2, path)
