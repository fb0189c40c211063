import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rankwise
from rankwise import history
from rankwise.core.terminal import to_json
from rankwise.history.importers.metrics import better_of, unit_of
from rankwise.history.importers.recognise import read_results
from rankwise.history.origin import Setting
from rankwise.history.storage.rows import to_batch
from tests.histories import rows, write

PUBLIC = Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
COLUMNS = "model, metric, value, samples, unit, better, status, text"
NCCL = """# nThread 1 nGpus 1 minBytes 8
#   Rank  0 Pid 1 on node-a device  0 [0x00] Big GPU
#   Rank  1 Pid 2 on node-b device  0 [0x00] Big GPU
#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong
   4096  1024 float sum -1 20.0 0.20 0.20 0 21.0 0.19 0.19 0
   8192  2048 float sum -1 22.0 0.37 0.37 3 23.0 0.35 0.35 0
"""


def v3(name, values, **more):
    return {
        "benchmark": {"name": "b"},
        "model": {"name": "m"},
        "metric": {"name": name, "benchmark_values": values} | more,
    }


def gbench(name, time, **more):
    return {"name": name, "real_time": time, "cpu_time": time, "time_unit": "us"} | more


# By file: its content, and some of the rows that it must give.
SAMPLES = {
    "v3.json": (
        [
            v3("instruction_count", [3086359081]),
            v3("accuracy", None, extra_info={"benchmark_values": ["pass"]}),
            v3("FAILURE_REPORT", 0),
            v3("speedup", [0]),
            v3("ttft_ms", ["inf"]),
        ],
        [
            ("m", "instruction_count", 3086359081, [3086359081], "instructions", "lower", "ok", None),
            ("m", "accuracy", None, [], "", "higher", "ok", "pass"),
            ("m", "FAILURE_REPORT", None, [], "", None, "failed", None),
            ("m", "speedup", None, [], "x", "higher", "failed", "it did not run"),
            ("m", "ttft_ms", None, [], "ms", "lower", "failed", "inf"),
        ],
    ),
    "v2.json": (
        [
            {"name": "m", "metric": "token_per_sec", "actual": 30.5},
            {"name": "m", "metric": "load_status", "actual": -1},
        ],
        [
            ("m", "token_per_sec", 30.5, [30.5], "token/s", "higher", "ok", None),
            ("m", "load_status", None, [], "", None, "failed", "status -1"),
        ],
    ),
    "ios.json": (
        [
            {
                "benchmarkModel": {"name": "m"},
                "deviceInfo": {"device": "Phone", "os": "iOS 18"},
                "metric": "peak_load_mem_usage(mb)",
                "actualValue": 3,
                "method": "load",
            }
        ],
        [("m", "peak_load_mem_usage(mb)", 3, [3], "MB", "lower", "ok", None)],
    ),
    "latency_tiny.json": (
        {"avg_latency": 2, "latencies": [1, 1, 4]},
        [("tiny", "latency", 2, [1, 1, 4], "s", "lower", "ok", None)],
    ),
    "throughput_tiny.json": (
        {"requests_per_second": 2, "tokens_per_second": 90},
        [("tiny", "tokens_per_second", 90, [90], "tokens/s", "higher", "ok", None)],
    ),
    "serving.json": (
        {"model_id": "/models/tiny", "p99_ttft_ms": 7, "request_rate": "inf", "generated_texts": ["secret"]},
        [("tiny", "p99_ttft_ms", 7, [7], "ms", "lower", "ok", None)],
    ),
    "pytest.json": (
        {"machine_info": {}, "benchmarks": [{"name": "t", "stats": {"median": 2, "data": [1, 2, 6]}}]},
        [("t", "time", 2, [1, 2, 6], "s", "lower", "ok", None)],
    ),
    "google.json": (
        {
            "context": {},
            "benchmarks": [
                gbench("a", 1),
                gbench("a", 3),
                gbench("a_stddev", 99, run_name="a", run_type="aggregate", aggregate_name="stddev"),
                gbench("b", 0, error_occurred=True, error_message="no device"),
            ],
        },
        [
            ("a", "real_time", 2, [1, 3], "us", "lower", "ok", None),
            ("b", "real_time", None, [], "us", "lower", "failed", "no device"),
        ],
    ),
    "inductor_timm_models_amp_training_cuda.csv": (
        "dev,name,batch_size,speedup,abs_latency\ncuda,a,8,1.5,20\ncuda,b,0,0.0,0.0\n",
        [
            ("a", "abs_latency", 20, [20], "ms", "lower", "ok", None),
            ("b", "speedup", None, [], "x", "higher", "failed", "it did not run"),
        ],
    ),
    "pr_time.csv": (
        "loop,count,3066000000,0.015\n\n\nsum,count,5,0.1\n",
        [("loop", "count", 3066000000, [3066000000], "", "lower", "ok", None)],
    ),
    "wide.csv": (
        "name,batch size,Latency (ms),accuracy\na,8,1.5,fail_accuracy\nb,8,OOM,pass\n",
        [
            ("a", "latency(ms)", 1.5, [1.5], "ms", "lower", "ok", None),
            ("a", "accuracy", None, [], "", "higher", "failed", "fail_accuracy"),
            ("b", "latency(ms)", None, [], "ms", "lower", "failed", "OOM"),
        ],
    ),
    "all_reduce.log": (
        NCCL,
        [
            ("all_reduce", "latency", 20, [20], "us", "lower", "ok", None),
            ("all_reduce", "latency", None, [], "us", "lower", "failed", "3 wrong elements"),
        ],
    ),
}


def add(name, **options):
    content = SAMPLES[name][0]
    return history.add(write(name, content if isinstance(content, str) else json.dumps(content)), **options)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format(name):
    assert add(name).problems == ()
    found = rows(f"SELECT {COLUMNS} FROM results")
    assert [each for each in SAMPLES[name][1] if each not in found] == []
    assert "secret" not in str(rows("FROM results"))


@pytest.mark.parametrize("format", ["v3", "csv"])
def test_an_export_reads_back_as_the_same_series(format):
    for name in SAMPLES:
        add(name, commit="abc")
    history.export("export.txt", format=format)
    assert history.add("export.txt", "copy").problems == ()
    sql = (
        f"SELECT suite, backend, mode, dtype, device, arch, params, series, commit, {COLUMNS} FROM results ORDER BY ALL"
    )
    without_filler = sql.replace(", text", ", nullif(text, 'failed')").replace(
        "samples", "coalesce(nullif(samples, []), [value])"
    )
    assert rows(without_filler, "copy") == rows(without_filler)


def test_an_analysis_keeps_its_steps(healthy):
    analysis = rankwise.analyze(healthy)
    history.add(write("a.json", to_json(analysis)))
    assert rows("SELECT value, len(samples) FROM results WHERE metric = 'step_time'") == [
        (analysis.step_us, analysis.steps)
    ]


@pytest.mark.parametrize(
    "data",
    [
        b"model,metric,value\ncaf\xc3\xa9,ms,1234.5\n",
        "\ufeffNightly;;\r\n\r\nModel; Metric ;VALUE\r\ncafé;ms;1.234,5\r\n;;\r\n".encode(),
        "model\tmetric\tvalue\rcafé\tms\t1 234.5\r".encode("utf-16"),
        gzip.compress('sep=,\nname,metric,value,\ncafé,ms,"1,234.5",\n'.encode(), mtime=0),
    ],
    ids=["plain", "european", "utf16", "packed"],
)
def test_csv_as_people_save_it(data):
    Path("a.csv").write_bytes(data)
    history.add("a.csv")
    assert rows("SELECT model, metric, value, params FROM results") == [("café", "ms", 1234.5, "")]


@pytest.mark.parametrize(
    ("text", "kept", "words"),
    [
        ('model,metric,value\na,ms,1\n\nb,ms,"1,234"\n', 1, "line 4: the value is '1,234', which is ambiguous"),
        ("model,metric,value\na,ms,1\nb,ms,3 ms\n", 1, "line 3: the value is '3 ms'"),
        ("model,metric,value\na,ms,1\nb,ms,\n", 1, "line 3: ms has no value"),
        ("model,ms,date\na,1,01/02/2026\n", 0, "line 2: the time '01/02/2026' is not clear"),
        (f"[\n{json.dumps(v3('a', [1]))},\n{{}},\n{json.dumps(v3('b', [2]))}]", 2, "line 3: the record has no metric"),
        (f"{json.dumps(v3('a', [1]))}\n{{oops\n{json.dumps(v3('b', [2]))}", 2, "line 2: it is not JSON"),
        (f"{json.dumps(v3('a', [1]))}\n{json.dumps(v3('b', [2]))[:-9]}", 1, "line 2: it"),
        (json.dumps(v3("a", [True])), 0, "line 1: a must be a number"),
        ('{"machine_info": {}, "benchmarks": [\n\n{"name": "t"}]}', 0, "line 3: Object missing required field `stats`"),
        ('{"a":' * 100_000, 0, "nested too deeply"),
        ("", 0, "is empty"),
        ("Some words.", 0, "not a known kind"),
        ("model,metric,value\na,ms,1\nb,ms,#DIV/0!\n", 1, "line 3: the value is '#DIV/0!', a spreadsheet's error"),
        ("model,metric,value\na,ms,timeout after 9 s\nb,ms,about 3\n", 1, "line 3: the value is 'about 3'"),
    ],
    ids=range(14),
)
def test_a_bad_record_is_named_by_line_and_costs_only_itself(text, kept, words):
    result = history.add(write("bad.txt", text))
    assert (result.added, len(result.problems)) == (kept, 1)
    assert result.problems[0].message.startswith("bad.txt") and words in result.problems[0].message


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_value_anywhere_in_a_file_crashes_the_reader(data):
    content = json.loads(
        json.dumps(SAMPLES[data.draw(st.sampled_from([each for each in SAMPLES if ".json" in each]))][0])
    )
    *path, last = data.draw(st.sampled_from(list(places(content))[1:]))
    holder = content
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(
        st.sampled_from([None, True, -1, 10**400, 1e308, "", "\ud800", [], [[]], {}, {"name": []}])
    )
    try:
        batch = to_batch(read_results(json.dumps(content).encode(), "a.json"), Setting(), "a.json")
    except rankwise.RankwiseError as error:
        assert "a.json" in str(error)
    else:
        assert len(batch.table) or batch.problems


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
def test_every_published_sample_loads_but_the_one_with_no_metric():
    folders = [PUBLIC / "results", PUBLIC / "collective-benchmarks"]
    result = history.add(folders)
    assert [Path(each.file).name for each in result.problems] == ["mock.json"]
    assert len(result.files) == sum(path.is_file() for each in folders for path in each.rglob("*")) - 1
    assert rows("SELECT count(*) FROM results WHERE value = 0 AND unit != ''") == [(0,)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model,train_ms\na,OOM", ("", "train_ms", "failed")),
        ("model,status,train_ms\na,killed,0", ("", "train_ms", "failed")),
        ("model,status,train_ms\na,killed,exit 9", ("", "train_ms", "failed")),
        ("model,bs,version,train_ms,remarks\na,8.0,2.0,1,checked", ("bs=8, version=2.0", "train_ms", "ok")),
        ("model;bs;train\uff08ms\uff09\na;1.024;1,5", ("bs=1024", "train(ms)", "ok")),
        ("dev,name,batch_size,speedup\ncuda,a,0.0,0.0", ("", "speedup", "failed")),
        ("model,result,train_ms\na,failed,", ("", "train_ms", "failed")),
        (
            "model,concurrency,param_level,shape,ms_per_token\na,8,3,4x4,1",
            ("concurrency=8, level=3, shape=4x4", "ms_per_token", "ok"),
        ),
        ("model,metric,value,stddev,torch,node\na,ms,1,0.2,2.5.1,box-1", ("torch=2.5.1", "ms", "ok")),
        (
            json.dumps(v3("ms", [1], extra_info={"shape": [4, 4], "log_path": "x", "hostname": "box-1"})),
            ("shape=[4, 4]", "ms", "ok"),
        ),
        ('{"num_prompts": 200, "completed": 3, "p99_ttft_ms": 1}', ("num_prompts=200", "p99_ttft_ms", "failed")),
    ],
    ids=range(11),
)
def test_what_is_a_parameter_a_metric_or_a_failure(text, expected):
    assert history.add(write("a.txt", text)).problems == ()
    assert rows("SELECT params, metric, status FROM results") == [expected]


@pytest.mark.parametrize(
    ("better", "metrics"),
    [
        ("lower", "runtime ms/step seconds_per_step errors_per_second accuracy_drop peak_mem"),
        ("higher", "tokens/s request_throughput TFLOPS geomean_speedup"),
        (None, "free_memory_gb widgets"),
    ],
)
def test_which_way_is_better(better, metrics):
    assert {better_of(each, unit_of(each)) for each in metrics.split()} == {better}
