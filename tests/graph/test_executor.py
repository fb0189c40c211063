import gzip
import json
import os
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn

import rankwise
from benchmarks.graph import Towers
from rankwise.graph import GraphError, ParallelExecutor, shim

ACTIONS = {}


@torch.library.custom_op("rankwise_tests::act", mutates_args=())
def act(x: Tensor, name: str) -> Tensor:
    result = x.clone()
    ACTIONS[name](result)
    return result


act.register_fake(lambda x, name: torch.empty_like(x))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def eager_executor(module, *inputs, workers=3):
    """Hands even the smallest task to another thread."""
    executor = ParallelExecutor(module, inputs, workers, inline_below_us=0)
    assert executor.branches
    return executor


def meeting():
    """Two branches that can only finish on two threads at once."""
    barrier = threading.Barrier(2)
    ACTIONS["meet"] = lambda _: barrier.wait(30)
    return Function(lambda own, x: [own.linear(act(x, "meet")) for _ in range(2)])


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_wide_model_is_split_and_a_tiny_one_is_not():
    for width, branches in ((256, 4), (8, 0)):
        model, x, threads = Towers(width, 4), torch.randn(width, width), torch.get_num_threads()
        with ParallelExecutor(model, (x,), 2) as executor:
            torch.testing.assert_close(executor(x), model(x))
        assert (executor.branches, torch.get_num_threads()) == (branches, threads)
        model.towers[0][0].weight.mul_(2)
        torch.testing.assert_close(executor(x), model(x))


def test_other_arguments_shapes_and_modes_get_their_own_graph():
    def forward(own, batch, scale=1):
        first = own.linear(batch["a"]) if batch["a"].shape[0] > 5 else -batch["a"]
        return {"first": first * scale, "rest": (own.linear(batch["b"]) + own.training, None)}

    model, same = Function(forward), torch.randn(3, 4)
    executor = eager_executor(model, {"a": same, "b": same})
    for rows, scale, training in (
        (3, 1, True),
        (4, 1, True),
        (5, 1, True),
        (6, 1, True),
        (1, 1, True),
        (0, 1, True),
        (3, 2, True),
        (3, 1, False),
    ):
        batch = {"a": torch.randn(rows, 4), "b": torch.randn(rows, 4)}
        keywords = {"scale": scale} if scale > 1 else {}
        torch.testing.assert_close(model.train(training)(batch, scale), executor(batch, **keywords))
    assert executor._exports == (
        7 if torch.__version__ >= "2.9" else 8
    )  # 5 rows share the graph of 4, if it has guards
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        executor({"a": same, "b": same.T})


def test_strides_grad_mode_and_a_submodules_mode_get_their_own_graph():
    def forward(own, x):
        with torch.no_grad():
            fixed = own.linear(x)
        return fixed, own.dropout(x.contiguous().view(-1))

    model, x = Function(forward), torch.randn(4, 4)
    model.dropout = nn.Dropout(1.0)
    nn.utils.parametrizations.weight_norm(model.linear)
    executor = eager_executor(model.eval(), x)
    torch.testing.assert_close(executor(x.T), model(x.T))
    with torch.enable_grad():
        assert not executor(x)[0].requires_grad
    model.dropout.train()
    assert not executor(x)[1].any()


def test_export_leaves_nothing_in_the_module_and_refuses_state_that_is_assigned():
    model = Function(lambda own, x: own.linear(x) + own.cache.setdefault("sine", x.sin()))
    model.cache = {}
    with pytest.raises(GraphError, match=r"assigns to cache\.sine"):
        ParallelExecutor(model, torch.ones(4), 2)
    assert not model.cache
    model(torch.ones(4))
    torch.testing.assert_close(ParallelExecutor(model, torch.ones(4), 2)(torch.zeros(4)), model(torch.zeros(4)))
    for calls in (0, nn.Buffer(torch.zeros(()))):
        model = Function(lambda own, x: setattr(own, "calls", own.calls + 1) or x * own.calls)
        model.calls = calls
        with pytest.raises(GraphError, match="assigns to calls"):
            ParallelExecutor(model, torch.ones(4), 2)


STEPS = {
    "add": lambda a, b: a + b,
    "sin": lambda a, b: a.sin(),
    "add_": lambda a, b: a.add_(b.clone()),
    "view": lambda a, b: a.t(),
    "set": lambda a, b: a[0].copy_(b[1] * 2).expand(4, 4) + 0,
    "noise": lambda a, b: torch.rand_like(a.contiguous()),
    "drop": lambda a, b: torch.dropout(a, 0.5, True),
    "same": lambda a, b: torch.dropout(a, 0.5, False),
    "reshape": lambda a, b: a.reshape(16).view(4, 4),
    "slow": lambda a, b: act(a, "nap"),
}


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 99), st.integers(0, 99)), min_size=5, max_size=14)
)
def test_random_programs_with_views_writes_and_random_numbers(program):
    def forward(_, *values):
        for name, one, other in program:
            values += (STEPS[name](values[one % len(values)], values[other % len(values)]),)
        return values

    ACTIONS["nap"] = lambda _: threading.Event().wait(0.001)
    model = Function(forward)
    executor = ParallelExecutor(model, (torch.zeros(4, 4), torch.zeros(4, 4)), 3, inline_below_us=0)
    for shared in (False, True):
        results = []
        for function in (executor, model):
            torch.manual_seed(1)
            x = torch.randn(4, 4)
            results.append(function(x, x if shared else x + 1))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_running_statistics_are_updated_in_order():
    ACTIONS["nap"] = lambda _: threading.Event().wait(0.02)
    models = [Function(lambda own, x: (own.norm(act(x, "nap")), own.norm(x + 5))) for _ in range(2)]
    for each in models:
        each.norm = nn.BatchNorm1d(4)
    x = torch.randn(8, 4)
    eager_executor(models[0], x)(x), models[1](x)
    torch.testing.assert_close(*(each.norm.state_dict() for each in models))


def test_values_are_freed_once_their_last_reader_is_done():
    seen = []
    ACTIONS["keep"] = lambda x: seen.append(weakref.ref(x.untyped_storage()))
    ACTIONS["look"] = lambda _: seen.append([each() for each in seen])

    def forward(_, x):
        shared = act(act(x, "keep"), "keep")
        return act(shared.sin() + shared.cos(), "look")

    eager_executor(Function(forward), torch.ones(4))(torch.ones(4))
    assert seen[-1] == [None, None]


def test_workers_inherit_grad_mode_and_autocast():
    x = torch.ones(4)
    executor = eager_executor(meeting(), x, workers=2)
    for mode, expected in (
        (torch.enable_grad, (True, False, torch.float32)),
        (lambda: torch.autocast("cpu"), (False, False, torch.bfloat16)),
        (torch.inference_mode, (False, True, torch.float32)),
        (torch.no_grad, (False, False, torch.float32)),
    ):
        with mode():
            assert [(each.requires_grad, each.is_inference(), each.dtype) for each in executor(x)] == [expected] * 2


def test_ten_thousand_runs_on_several_executors_and_callers():
    models = [Towers(4, 3, 1) for _ in range(2)]
    executors = [eager_executor(each, torch.ones(2, 4)) for each in models]

    def call(caller):
        with torch.no_grad():
            for run in range(2500):
                x, which = torch.full((2, 4), caller * 2500.0 + run), (caller + run) % 2
                assert torch.equal(executors[which](x), models[which](x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))


def test_a_failing_node_raises_in_the_caller_and_the_executor_goes_on():
    model = Function(lambda own, one, other: [own.table(act(each, "meet")) for each in (one, other)])
    model.table, good, _ = nn.Embedding(3, 2), torch.tensor([1]), meeting()
    executor = eager_executor(model, good, good)
    for inputs in [(good, good + 9), (good + 9, good)] * 20:
        with pytest.raises(IndexError, match=r"raised by aten.embedding.default in table"):
            executor(*inputs)
        assert [each.shape for each in executor(good, good)] == [(1, 2)] * 2


def test_a_forked_child_gets_threads_of_its_own():
    executor = eager_executor(meeting(), x := torch.ones(4))
    executor(x)
    if not (child := os.fork()):
        try:
            os._exit(len(executor(x)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(GraphError, match="cannot trace Function"):
        ParallelExecutor(Function(lambda _, x: x if x.sum() > 0 else -x), (torch.ones(4),), 2)


def test_each_operator_is_profiled_once_and_only_for_the_caller_that_profiles(monkeypatch):
    x, stop = torch.ones(4), threading.Event()
    executor, other = eager_executor(meeting(), x), eager_executor(Function(lambda _, x: (x.sin(), x.cos())), x)
    with monkeypatch.context() as unbuilt:
        unbuilt.setattr("rankwise.graph.executor.shim", None)
        executor(x)

    def unrelated():
        while not stop.wait(0.0005):
            other(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(unrelated)
        try:
            for _ in range(30):
                with torch.profiler.profile() as profiler:
                    executor(x), other(x)
                executor(x)
                names = Counter(each.name for each in profiler.events())
                assert (names["aten::linear"], names["aten::sin"], names["aten::cos"]) == (2, 1, 1)
                assert len({each.thread for each in profiler.events() if each.name == "aten::linear"}) == 2
        finally:
            stop.set()


@pytest.mark.parametrize("threads", [False, True])
def test_our_own_traces_have_the_workers_operators(tmp_path, threads):
    executor = eager_executor(meeting(), x := torch.ones(4))
    with rankwise.profile(tmp_path, skip=1, steps=2, threads=threads) as profiler:
        for _ in range(5):
            executor(x)
            profiler.step()
    (trace,) = tmp_path.rglob("*_trace.json.gz")
    events = [
        each
        for each in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        if each.get("name") == "aten::linear"
    ]
    assert (len(events), len({each["tid"] for each in events}) > 1) == (4, True)


def test_with_no_compiler_a_profiled_call_is_serial_and_warns(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(shim, "_shim", shim._shim.__wrapped__)
    executor = eager_executor(Towers(4, 3, 1), x := torch.ones(4))
    with pytest.warns(UserWarning, match="runs serially while profiling"), torch.profiler.profile() as profiler:
        executor(x)
    assert list(Counter(each.thread for each in profiler.events() if each.name == "aten::linear").values()) == [3]
