"""The interface that every format's reader has, shown on a format that is made up here."""

import json

import numpy as np
import pytest

import rankwise
from rankwise.inputs.discover import discover
from rankwise.traces import readers
from rankwise.traces.columns import Damage, Role, Trace, TraceParts
from rankwise.traces.errors import NotATraceError
from rankwise.traces.header import Header
from rankwise.traces.inputs import Inputs
from rankwise.traces.kineto.reader import KinetoReader
from rankwise.traces.spans import SpanTable
from rankwise.traces.vocabulary import step_number
from tests.handmade import kernel, launch, save, step, trace

# Two steps, each of which launches one kernel: role, name, lane, start and length in microseconds, correlation id.
ROWS = [
    ("COMPUTE", "gemm", (0, 7), 1120, 60, 2),
    ("COMPUTE", "gemm", (0, 7), 1020, 60, 1),
    ("LAUNCH", "cudaLaunchKernel", (1, 1), 1010, 2, 1),
    ("LAUNCH", "cudaLaunchKernel", (1, 1), 1110, 2, 2),
    ("STEP", "ProfilerStep#1", (1, 1), 1000, 100, -1),
    ("STEP", "ProfilerStep#2", (1, 1), 1100, 100, -1),
]
SAME_IN_KINETO = trace(
    [
        *(step(1, 1000, 100), launch(1010, 1), kernel("gemm", 1020, 60, correlation=1)),
        *(step(2, 1100, 100), launch(1110, 2), kernel("gemm", 1120, 60, correlation=2)),
    ]
)


class RowsReader:
    """Reads a list such as ROWS, with no collectives."""

    def recognises(self, source):
        return source.path.suffix == ".rows"

    def split(self, sources, workers):
        return sources, []

    def read(self, source, *, every_input, every_frame, processes=1):
        with source.open() as file:
            rows = json.load(file)
        if not rows:
            raise NotATraceError("it has no rows")
        role_names, names, lanes, start_us, length_us, correlation = zip(*rows, strict=True)
        roles = [Role[name] for name in role_names]
        table = SpanTable()
        kinds = [
            table.add_kind(table.add_name(name, role), tuple(lane))
            for name, role, lane in zip(names, roles, lanes, strict=True)
        ]
        table.append(
            start=np.array(start_us) * 1000,
            length=np.array(length_us) * 1000,
            kind=np.array(kinds),
            role=np.array(roles),
            correlation=np.array(correlation),
        )
        spans = table.sort(keep_sequence=every_input)
        names = spans.events.names
        columns = ("row", "last_row", "call", "spec", "seq", "channel", "absorbed", "lost_calls", "other_reductions")
        return Trace(
            header=Header(),
            origin_ns=spans.origin_ns,
            events=spans.events,
            inputs=[Inputs()],
            parts=TraceParts(specs=[], **dict.fromkeys(columns, np.zeros(0, np.int64))),
            activities=[table.activities.get(name) for name in range(len(names))],
            step_numbers={index: step_number(name) for index, name in enumerate(names) if step_number(name)},
            damage=Damage(repairs={}, event_count=len(rows)),
            peak_memory=None,
        )


@pytest.fixture(autouse=True)
def second_format(monkeypatch):
    monkeypatch.setattr(readers, "READERS", (RowsReader(), *readers.READERS))


def source_of(path, content):
    (source,), _ = discover([str(save(path, content))])
    return source


@pytest.mark.parametrize(
    ("name", "content", "expected"), [("a.rows", ROWS, RowsReader), ("any.name", SAME_IN_KINETO, KinetoReader)]
)
def test_each_format_has_its_reader_and_gives_sorted_linked_events(tmp_path, name, content, expected):
    source = source_of(tmp_path / name, content)
    reader = readers.reader_for(source)
    assert type(reader) is expected
    read = reader.read(source, every_input=False, every_frame=False)
    assert read.origin_ns == 1_000_000
    assert read.events.start.tolist() == [0, 10_000, 20_000, 100_000, 110_000, 120_000]
    assert read.events.launch.tolist() == [-1, -1, 1, -1, -1, 4]


def test_a_listed_reader_is_all_that_the_analysis_needs(tmp_path):
    result = rankwise.analyze(save(tmp_path / "a.rows", ROWS), cache=False)
    expected = rankwise.analyze(save(tmp_path / "a.json", SAME_IN_KINETO), cache=False)
    assert result.steps == 2
    assert result.verdict == expected.verdict
    assert result.ranks[0].steps == expected.ranks[0].steps


def test_a_readers_refusal_reaches_the_user(tmp_path):
    with pytest.raises(rankwise.RankwiseError, match=r"a\.rows cannot be read: it has no rows\."):
        rankwise.analyze(save(tmp_path / "a.rows", []))
