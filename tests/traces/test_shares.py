"""A file that several processes read gives the trace that one process gives."""

import gzip
import json
import random

import numpy as np
import pytest

import rankwise
from rankwise.core import compression
from rankwise.inputs.discover import discover
from rankwise.traces.kineto import reader
from rankwise.traces.kineto.shares import read_shares
from tests.handmade import kernel, span, trace
from tests.simulator import Job, write_traces

OPTIONS = {"every_input": True, "every_frame": True}


def events(index):
    at, shapes = 1000 + 50 * index, {"Input Dims": [[index % 7 + 1, 8], [8, 8]], "Input type": ["float", "float"]}
    totals = {"Device Type": 1, "Total Allocated": index * 37 % 101, "Total Reserved": index * 53 % 211}
    return [
        span("cpu_op", "aten::mm", at, 20, **shapes),
        span("cpu_op", f"aten::op{index * 7 % 40}", at + 21, 5),
        span("cuda_runtime", "cudaLaunchKernel", at + 5, 4, correlation=index),
        kernel(f"gemm{index % 5}" if index % 9 else "ncclDevKernel_AllReduce", at + 12, 9, correlation=index),
        {"ph": "i", "name": "[memory]", "ts": at, "args": totals},
    ]


TEXT = json.dumps(trace([event for index in range(120) for event in events(index)], 1, 2)).encode()


@pytest.fixture
def source_of(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "CHUNK_BYTES", 1500)
    monkeypatch.setattr(reader, "_WORTH_SHARING_BYTES", 0)

    def saved(data):
        (path := tmp_path / "trace.json").write_bytes(data)
        return discover([str(path)])[0][0]

    return saved


def plain(value):
    if isinstance(value, np.ndarray):
        return value.tolist()
    return {name: plain(field) for name, field in vars(value).items()} if hasattr(value, "__dict__") else value


def read(source, processes):
    return plain(reader.KinetoReader().read(source, processes=processes, **OPTIONS))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT, id="plain"),
        pytest.param(gzip.compress(TEXT), id="gzip"),
        pytest.param(TEXT[:50_000], id="truncated"),
        pytest.param(TEXT.replace(b"op13", b"op\xff"), id="with events to mend"),
    ],
)
def test_the_processes_share_the_work_and_agree_with_one(source_of, data):
    shares = read_shares(source := source_of(data), 3, **OPTIONS)
    assert all(len(share.batches) > 10 for share in shares)
    assert plain(reader.join_shares(shares, every_input=True)) == read(source, 1)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT + TEXT, id="a second trace"),
        pytest.param(TEXT.replace(b'"Input type"', b'"x": [{"id": 1}, {"id": 2}], "Input type"'), id="false gaps"),
        pytest.param(TEXT.replace(b"aten::op14", b"cudaStreamBeginCapture"), id="a graph's capture"),
    ],
)
def test_one_process_takes_over_where_the_others_lose_their_place(source_of, data):
    assert read_shares(source := source_of(data), 3, **OPTIONS) is None
    assert read(source, 3) == read(source, 1)


@pytest.mark.parametrize("seed", range(12))
def test_damage_anywhere_reads_the_same(source_of, seed):
    draw, data = random.Random(seed), bytearray(TEXT)
    for _ in range(4):
        at = draw.randrange(200, len(data))
        data[at : at + draw.randrange(40)] = draw.choice([b"}]", b"[", b'"', b"\0\0", b'}, {"ph": '])
    source = source_of(bytes(data))
    assert read(source, 2) == read(source, 1)


def test_a_lone_file_is_read_by_all_the_workers(source_of, tmp_path, monkeypatch):
    path, joined, join = write_traces(Job(dp=1), tmp_path / "job"), [], reader.join_shares
    monkeypatch.setattr(reader, "join_shares", lambda shares, **how: joined.append(len(shares)) or join(shares, **how))
    assert rankwise.analyze(path, workers=3, cache=False) == rankwise.analyze(path, workers=1, cache=False)
    assert joined == [3]
