import gzip
import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import compression
from rankwise.traces.columns import Damage
from rankwise.traces.errors import NotATraceError
from rankwise.traces.kineto import reader, splitter
from tests.handmade import kernel, save, span, trace

EVENTS = [
    span("cpu_op", f"op{index}", 1000 + 10 * index + 0.125, 5.001, note={"a": [1, {"b": "}, {"}]})
    for index in range(50)
]
DOCUMENT = trace(EVENTS, 3, 8)
TEXT = json.dumps(DOCUMENT).encode()


def read_trace(path):
    with path.open("rb") as file:
        return reader.read_trace(file)


def spans(read):
    events = read.events
    rows = zip(events.name.tolist(), events.start.tolist(), events.end.tolist(), strict=True)
    return [(events.names[name], read.origin_ns + start, end - start) for name, start, end in rows]


EXPECTED = [(f"op{index}", 1_000_125 + 10_000 * index, 5001) for index in range(50)]


@pytest.fixture(params=[61, compression.CHUNK_BYTES], ids=["tiny chunks", "one chunk"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "CHUNK_BYTES", request.param)
    return lambda data: read_trace(save(tmp_path / "misnamed.json", data))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT, id="plain"),
        pytest.param(gzip.compress(TEXT), id="gzip"),
        pytest.param(gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]), id="two gzip members"),
        pytest.param(zstandard.compress(TEXT), id="zstd"),
        pytest.param(b"\xef\xbb\xbf" + TEXT, id="BOM"),
        pytest.param(TEXT.decode().encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps(DOCUMENT, indent=4).replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(json.dumps(DOCUMENT, separators=(",", ":")).encode(), id="minified"),
        pytest.param(json.dumps(DOCUMENT, sort_keys=True, indent="\t").encode(), id="sorted keys"),
        pytest.param(json.dumps(dict(reversed(DOCUMENT.items()))).encode(), id="header last"),
    ],
)
def test_every_way_of_saving_reads_the_same(read, data):
    result = read(data)
    assert spans(result) == EXPECTED
    assert (result.header.rank, result.header.world_size) == (3, 8)
    assert result.damage == Damage(repairs={}, event_count=len(EVENTS))


def test_a_bare_array_is_a_trace(read):
    assert spans(read(json.dumps(EVENTS).encode())) == EXPECTED


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (b'a "b" c', "a bare quote or backslash"),
        (b"C:\\Users\\x", "a bare quote or backslash"),
        (b"ends in \\", "a bare quote or backslash"),
        (b"bad \xff\xfe bytes", "invalid UTF-8"),
        (b"bell \x07 and \x00", "control bytes"),
    ],
)
def test_a_damaged_name_costs_nothing_else(read, name, fault):
    result = read(TEXT.replace(b"op20", name))
    assert [row[1:] for row in spans(result)] == [row[1:] for row in EXPECTED]
    assert result.damage.repairs == {fault: 1}


def test_inf_and_oversized_integers_keep_their_event_and_its_link(read):
    events = [
        span("cuda_runtime", "cudaMemcpyAsync", 1, 2, correlation=5),
        kernel("Memcpy", 9, 1, correlation=5, x=777, y=2**70),
    ]
    result = read(json.dumps(trace(events)).replace("777", "inf").encode())
    assert result.events.launch.tolist() == [-1, 0]
    assert result.damage.repairs == {"inf or nan": 1}


def test_epoch_timestamps_keep_their_nanoseconds(read):
    result = read(TEXT.replace(b'"ts": 1', b'"ts": 1711964646661'))
    assert [start - 1_711_964_646_660_000_000 for _, start, _ in spans(result)] == [row[1] for row in EXPECTED]


def test_impossible_times_are_left_out_and_counted(read):
    result = read(json.dumps(trace([*EVENTS, span("cpu_op", "x", 1e300, 1), span("cpu_op", "y", 1100, -4)])).encode())
    assert spans(result) == EXPECTED
    assert result.damage.bad_times == 2
    assert result.damage.repairs == {}


@pytest.mark.parametrize(
    "data", [b"", b"hello", b'{"nodes": []}', b"[1, 2]", gzip.compress(b"", mtime=0), b"\x1f\x8b\x08broken"]
)
def test_other_files_are_refused(read, data):
    with pytest.raises(NotATraceError):
        read(data)


def test_an_event_past_the_limit_stops_the_reading_and_keeps_what_came_before(tmp_path, monkeypatch):
    monkeypatch.setattr(splitter, "MOST_EVENT_BYTES", 1 << 20)
    result = read_trace(save(tmp_path / "t.json", trace([*EVENTS, span("cpu_op", "x" * (2 << 20), 2000, 1)])))
    assert spans(result) == EXPECTED
    assert "limit" in result.damage.stopped


def test_a_file_that_expands_past_the_limit_is_stopped_early(read):
    event = json.dumps(EVENTS[0]).encode() + b","
    result = read(zstandard.compress(b'{"traceEvents": [' + event * 1_000_000))
    assert "expands past the limit" in result.damage.stopped
    assert result.damage.event_count < 200_000


@pytest.mark.parametrize("splinter", [b"1}]}", b"1}]", b'{"a":[ {"ph": "i"}, ', b"[["])
def test_a_stray_bracket_neither_ends_nor_swallows_the_events(read, splinter):
    result = read(TEXT.replace(b'"op20", "pid": ', b'"op20", "pid": ' + splinter))
    assert [row for row in spans(result) if row[1] != EXPECTED[20][1]] == EXPECTED[:20] + EXPECTED[21:]
    assert result.damage.repairs or result.damage.lost_passages


def test_deep_nesting_costs_one_event(read):
    result = read(TEXT.replace(b'"op20"', b'"op20", "deep": ' + b"[" * 5000 + b"]" * 5000))
    assert [row for row in spans(result) if row[1] != EXPECTED[20][1]] == EXPECTED[:20] + EXPECTED[21:]


@given(st.integers(TEXT.index(b"op1"), len(TEXT) - 3))
def test_a_file_cut_anywhere_gives_the_events_before_the_cut(tmp_path_factory, cut):
    result = read_trace(save(tmp_path_factory.getbasetemp() / "cut.json", TEXT[:cut]))
    whole = TEXT[:cut].count(b"]}}}")
    assert spans(result)[:whole] == EXPECTED[:whole]
    assert result.damage.stopped


@given(st.binary(max_size=12))
def test_any_bytes_in_a_name_spare_the_other_events(tmp_path_factory, noise):
    result = read_trace(save(tmp_path_factory.getbasetemp() / "noise.json", TEXT.replace(b"op20", b"x" + noise)))
    assert [row for row in spans(result) if row[1] != EXPECTED[20][1]] == EXPECTED[:20] + EXPECTED[21:]
