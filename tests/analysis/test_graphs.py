"""Seeing inside CUDA graphs, with a capture and without."""

import gzip
import json

import pytest

import rankwise
from tests.handmade import kernel, launch, save, span, trace
from tests.test_public_traces import TRACES

LAYERS = 4
needs_public_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="needs the public traces")
PUBLIC_PAIRS = [("sglang_Qwen3-8B_decode", "capture-sglang"), ("graph_execution", "capture-vllm")]


def nodes(batch):
    """Each node's module, operator, shapes, kernel and microseconds."""
    layer = [
        ("Norm", "aten::rms_norm", [[batch, 1000]], "rms_norm_kernel", 2),
        ("Attention", "aten::mm", [[batch, 1000], [1000, 3000]], "nvjet_tst", 6),
        ("Attention", "server::attention", [[batch, 3000]], "paged_attention", 12),
        ("Mlp", "aten::mm", [[batch, 1000], [1000, 8000]], "nvjet_tst", 20),
    ]
    return [("Embedding", "aten::embedding", [[5000, 1000]], "gather_kernel", 4), *layer * LAYERS]


def capture(batch=8, *, named=True, annotated=True, graph=None, branches=False, begin=0):
    graph = graph or nodes(batch)
    end = begin + 10 * len(graph) + 20
    events = [launch(begin + 2, begin + 1, "cudaStreamBeginCapture"), launch(end, begin + 2, "cudaStreamEndCapture")]
    if annotated:
        events.append(span("user_annotation", f"capture_{batch}_FULL", begin, end + 5 - begin))
    if branches:
        events.append(launch(begin + 5, begin + 3, "cudaStreamWaitEvent"))
    for position, (module, operator, shapes, name, _) in enumerate(graph, 1):
        start, inputs = begin + 10 * position, {"Input Dims": shapes, "Input type": ["c10::BFloat16"] * len(shapes)}
        call = launch(start + 2, start)
        call["args"] |= {"kernel": name} if named else {}
        events += [
            span("python_function", f"nn.Module: {module}_0", start, 9),
            span("cpu_op", operator, start + 1, 7, **inputs),
            call,
        ]
    return events


def replay(batch=8, graph=None, launches=2, streams=(7,)):
    events = []
    for step in range(1, launches + 1):
        time = 100_000 * step
        name = f"step[DECODE bs={batch}]" if batch else f"ProfilerStep#{step}"
        events += [span("user_annotation", name, time, 1000), launch(time + 1, time, "cudaGraphLaunch")]
        for position, (*_, name, length) in enumerate(graph or nodes(8)):
            events.append(kernel(name, time + 10, length, streams[position % len(streams)], correlation=100_000 * step))
            time += length
    return events


def profile_of(folder, replayed, *captures):
    for number, events in enumerate(captures):
        save(folder / "captures" / f"graph{number}.json", trace(events))
    save(folder / "trace.json", trace(replayed))
    return rankwise.ops(folder)


def products(profile):
    return {(row.shapes, row.module): row.tflops for row in profile.operators if row.name == "aten::mm"}


def warns(profile, words):
    return any(words in warning for warning in profile.warnings)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("annotated", [True, False])
def test_a_capture_beside_the_trace_gives_operators_shapes_and_modules(tmp_path, named, annotated):
    profile = profile_of(tmp_path, replay(), capture(named=named, annotated=annotated))
    assert products(profile) == {
        (((8, 1000), (1000, 3000)), "Attention"): 2 * 8 * 1000 * 3000 / 6e6,
        (((8, 1000), (1000, 8000)), "Mlp"): 2 * 8 * 1000 * 8000 / 20e6,
    }
    assert profile.operators[0].count == 2 * LAYERS
    assert (profile.graph_us, profile.captured_us) == (0, profile.device_us)
    assert rankwise.analyze(tmp_path).steps == 2  # the capture is no second job


@pytest.mark.parametrize("spelling", [float, str])
def test_shapes_that_another_program_saved_as_floats_or_text_are_read(tmp_path, spelling):
    graph = [(*node[:2], [[*map(spelling, shape)] for shape in node[2]], *node[3:]) for node in nodes(8)]
    assert products(profile_of(tmp_path / "other", replay(), capture(graph=graph))) == products(
        profile_of(tmp_path / "plain", replay(), capture())
    )


def test_a_capture_may_be_named_or_be_in_the_trace_itself(tmp_path, cli):
    replayed, captured = save(tmp_path / "a.json", trace(replay())), save(tmp_path / "b.json", trace(capture()))
    assert "100% is tied to one by the capture of its graph" in cli("ops", replayed, "--capture", captured).stdout
    both = save(tmp_path / "both.json", trace([*capture(), *replay()]))
    assert rankwise.ops(both).graph_us == 0
    assert not warns(rankwise.analyze(both), "missing")
    with pytest.raises(rankwise.RankwiseError, match=r"No trace in .*a\.json shows a graph's capture"):
        rankwise.ops(replayed, capture=replayed)


@pytest.mark.parametrize(
    ("batch", "captured", "expected"),
    [
        (8, (4, 8, 16), 8),
        (5, (4, 8, 16), 8),
        (30, (32,), 32),
        (4, (8,), None),
        (20, (32,), None),
        (9, (4, 8), None),
        (32, (8, 256), None),
        (900, (896, 1024), 1024),
    ],
)
def test_the_capture_must_be_the_one_for_the_steps_batch(tmp_path, batch, captured, expected):
    profile = profile_of(tmp_path, replay(batch), *(capture(size) for size in captured))
    assert {shapes[0][0] for shapes, _ in products(profile)} == ({expected} if expected else set())
    assert warns(profile, f"a step has a batch of {batch},") == (expected is None)


def test_with_no_batch_size_only_a_lone_capture_is_used(tmp_path):
    one = profile_of(tmp_path / "one", replay(None), capture(8, annotated=False))
    assert one.captured_us == one.device_us
    assert warns(one, "right only if it is the capture's")
    several = profile_of(tmp_path / "two", replay(None), capture(8), capture(16))
    assert several.captured_us == 0
    assert warns(several, "several captured graphs fit")


def test_a_servers_capture_is_not_used_for_a_step_of_unknown_size(tmp_path):
    profile = profile_of(tmp_path, replay(None), capture(8))
    assert profile.captured_us == 0
    assert warns(profile, "the capture is for one batch size")


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "other", [lambda graph: graph[:-1], lambda graph: [*graph[1:], graph[0]], lambda graph: graph[::-1]]
)
def test_another_graphs_capture_explains_nothing(tmp_path, named, other):
    profile = profile_of(tmp_path, replay(), capture(named=named, graph=other(nodes(8))))
    assert profile.captured_us == 0
    assert warns(profile, "no captured graph has the same kernels")


def test_without_names_a_kernel_must_suit_its_operator(tmp_path):
    swapped = {"rms_norm_kernel": "paged_attention", "paged_attention": "rms_norm_kernel"}
    graph = [(*node[:3], swapped.get(node[3], node[3]), node[4]) for node in nodes(8)]
    assert profile_of(tmp_path, replay(graph=graph), capture(named=False)).captured_us == 0


@pytest.mark.parametrize(("width", "is_explained"), [(1, True), (10, False)])
def test_a_wider_models_capture_is_refused_for_its_impossible_rates(tmp_path, width, is_explained):
    graph = [
        (
            *node[:2],
            [[rows, width * columns] if rows == 1000 else [rows, columns] for rows, columns in node[2]],
            *node[3:],
        )
        for node in nodes(8)
    ]
    save(tmp_path / "capture.json", trace(capture(graph=graph)))
    save(tmp_path / "trace.json", trace(replay(), deviceProperties=[{"name": "NVIDIA H100 80GB HBM3"}]))
    profile = rankwise.ops(tmp_path)
    assert bool(profile.captured_us) == is_explained
    assert warns(profile, "faster than the device can be") != is_explained


def test_on_parallel_branches_only_a_name_with_one_operator_is_attributed(tmp_path):
    profile = profile_of(tmp_path / "named", replay(streams=(7, 8)), capture(branches=True))
    assert {row.name: row.origin for row in profile.operators} == {
        "nvjet_tst": "graph",
        **dict.fromkeys(("server::attention", "aten::rms_norm", "aten::embedding"), "operator"),
    }
    assert profile_of(tmp_path / "not", replay(streams=(7, 8)), capture(branches=True, named=False)).captured_us == 0


def test_with_no_capture_a_graph_goes_by_family_and_layer(tmp_path, cli):
    profile = profile_of(tmp_path, replay(launches=3))
    (graph,) = profile.graphs
    assert (graph.launches, graph.kernels, graph.device_us) == (3, 17, 4 + 40 * LAYERS)
    assert {family.name: family.device_us for family in graph.families} == {
        "gemm": 104,
        "attention": 48,
        "norm": 8,
        "other": 4,
    }
    assert (graph.layers, graph.layer_us) == (LAYERS, 40)
    assert [(row.name, row.calls, row.device_us) for row in graph.layer_kernels] == [
        ("rms_norm_kernel", 1, 2),
        ("nvjet_tst", 2, 26),
        ("paged_attention", 1, 12),
    ]
    printed = " ".join(cli("ops", tmp_path).stdout.split())
    assert "Layers: 4 of 40.0 us each" in printed
    assert "give that trace with --capture" in printed


def test_a_graph_in_which_nothing_repeats_has_no_layers(tmp_path):
    assert profile_of(tmp_path, replay(graph=nodes(8)[:5])).graphs[0].layers is None


def test_a_table_that_is_only_looked_up_in_gets_no_impossible_bandwidth(tmp_path):
    graph = [("Embedding", "triton_poi_fused_0", [[200_000, 3000], [8, 3000]], "triton_poi_fused_0", 4), *nodes(8)]
    (row,) = (
        row for row in profile_of(tmp_path, replay(graph=graph), capture(graph=graph)).operators if "triton" in row.name
    )
    assert row.gb_per_s is None


@needs_public_traces
@pytest.mark.parametrize(("replayed", "captured"), PUBLIC_PAIRS)
def test_real_captures_explain_the_device_time_also_without_their_kernels_names(tmp_path, replayed, captured):
    replayed = TRACES / "tracelens-inference" / f"{replayed}.json.gz"
    profile = rankwise.ops([replayed, TRACES / "tracelens-graph-capture"])
    assert profile.graph_us + profile.unattributed_us < 0.01 * profile.device_us
    assert all(0.005 < row.peak_share < 1 for row in profile.operators if row.name.endswith("mm"))

    # As CUDA records it.
    content = json.loads(gzip.decompress((TRACES / "tracelens-graph-capture" / f"{captured}.json.gz").read_bytes()))
    for event in content["traceEvents"]:
        event.get("args", {}).pop("kernel", None)
    assert rankwise.ops(replayed, capture=save(tmp_path / "capture.json", content)).operators == profile.operators


@needs_public_traces
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("sglang-tp4-decode", 48),
        ("sglang-tp4-prefill-first", 48),
        ("tracelens-inference/sglang_Qwen3-8B_decode.json.gz", 36),
        ("tracelens-inference/graph_execution.json.gz", 24),
    ],
)
def test_real_graphs_have_their_models_layers(name, layers):
    assert rankwise.ops(TRACES / name).graphs[0].layers == layers
