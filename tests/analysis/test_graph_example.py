"""One rank's dependency graph, for a step that is small enough to work out by hand.

The host launches two kernels, an all-reduce and an update, and then waits for the device. Times are in microseconds,
and each `^` is a launch.

               0         1000      2000      3000      4000      5000      6000
    host       |^^  ^   ^[---------------- sync ----------------]          |
    stream 7    [matmul-][--relu--]                    [-update-]
    stream 20                      [----all-reduce----]

That gives the nodes below. An arrow points at the node that has to wait.

    host       0 --> 5 --> 6 --> 7 --> 8 --> 9 --> 10
                           |     |     |           ^
                    launch |     |     |           | sync
                           v     |     v           |
    stream 7               1 ----|---> 2 ----------+
                           |     |     ^
                           |     v     |
    stream 20              +---> 3 --> 4

    0     the origin                    5     the start of the host's timeline
    1     matmul and relu               6-8   the host, up to the launches of matmul, the all-reduce and the update
    2     the update                    9     the host, up to the sync
    3, 4  the all-reduce's arrival,     10    the host, from the device's finishing to the end of the step
          and the all-reduce itself
"""

import io
import json

import pytest

from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN
from rankwise.analysis.rank.summary import summarise
from rankwise.traces.kineto.reader import read_trace
from tests.handmade import collective, kernel, launch, span, step, trace

EVENTS = [
    step(1, start=0, length=6000),
    launch(start=100, correlation=1),
    launch(start=200, correlation=2),
    launch(start=500, correlation=3),
    launch(start=900, correlation=4),
    span("cuda_runtime", "cudaDeviceSynchronize", start=1000, length=4010),
    kernel("matmul", start=110, length=890, correlation=1),
    kernel("relu", start=1000, length=1000, correlation=2),
    collective(start=2000, length=2000, members=[0, 1], correlation=3),
    kernel("update", start=4000, length=1000, correlation=4),
]

FORWARD, UPDATE, ARRIVAL, ALL_REDUCE = 1, 2, 3, 4
HOST_START, TO_MATMUL, TO_ALL_REDUCE, TO_UPDATE, TO_SYNC, AFTER_SYNC = 5, 6, 7, 8, 9, 10


@pytest.fixture(scope="module")
def summary():
    return summarise(read_trace(io.BytesIO(json.dumps(trace(EVENTS, rank=0, world_size=2)).encode())))


def in_us(times_ns):
    return (times_ns / 1000).tolist()


def edges_of(graph, link):
    """The source, target and delay of each edge of one kind."""
    edges = graph.edges.unpacked()
    chosen = edges.link == link
    columns = edges.source[chosen].tolist(), edges.target[chosen].tolist(), in_us(edges.delay[chosen])
    return set(zip(*columns, strict=True))


def work_in(summary, node):
    """A node's work, by the name of its label."""
    pieces = summary.graph.pieces.unpacked()
    chosen = pieces.node == node
    names = [summary.labels[label].name for label in pieces.label[chosen]]
    return dict(zip(names, in_us(pieces.time[chosen]), strict=True))


def test_a_node_ends_where_something_depends_on_it(summary):
    assert dict(enumerate(in_us(summary.graph.nodes.unpacked().end))) == {
        ORIGIN: 0,
        FORWARD: 2000,  # only relu waits for matmul, so the two share a node
        UPDATE: 5000,
        ARRIVAL: 2000,
        ALL_REDUCE: 4000,
        HOST_START: 0,
        TO_MATMUL: 100,
        TO_ALL_REDUCE: 500,  # relu opens no node, so its launch at 200 ends none
        TO_UPDATE: 900,
        TO_SYNC: 1000,
        AFTER_SYNC: 6000,
    }
    assert summary.graph.host_nodes == 6
    assert summary.parts.node.tolist() == [ALL_REDUCE]


def test_work_follows_its_own_queue_and_what_it_needs_from_another_stream(summary):
    assert edges_of(summary.graph, Dependency.ORDER) == {
        (FORWARD, UPDATE, 0),
        (FORWARD, ARRIVAL, 0),  # the all-reduce began as relu ended
        (ARRIVAL, ALL_REDUCE, 0),
        (ALL_REDUCE, UPDATE, 0),  # and the update as the all-reduce ended
        (ORIGIN, HOST_START, 0),
        (HOST_START, TO_MATMUL, 0),
        (TO_MATMUL, TO_ALL_REDUCE, 0),
        (TO_ALL_REDUCE, TO_UPDATE, 0),
        (TO_UPDATE, TO_SYNC, 0),
        (TO_SYNC, AFTER_SYNC, 0),
    }


def test_device_work_follows_its_launch_by_the_latency_seen_on_an_idle_stream(summary):
    latency = 110 - 100  # matmul's
    assert edges_of(summary.graph, Dependency.LAUNCH) == {
        (TO_MATMUL, FORWARD, latency),
        (TO_ALL_REDUCE, ARRIVAL, latency),
        (TO_UPDATE, UPDATE, latency),
    }


def test_a_sync_is_an_edge_and_its_wait_is_in_no_node(summary):
    assert edges_of(summary.graph, Dependency.SYNC) == {(UPDATE, AFTER_SYNC, 0)}
    # Of the sync's 4010 us, only the 10 after the device had finished are work.
    assert work_in(summary, AFTER_SYNC) == {"cudaDeviceSynchronize": 10, "a pause at the end of the step": 990}


def test_a_node_holds_its_work_by_label(summary):
    assert work_in(summary, FORWARD) == {"matmul": 890, "relu": 1000}
    assert work_in(summary, UPDATE) == {"update": 1000}
    # From 100 to 500 the host makes two launches of 2 us.
    assert work_in(summary, TO_ALL_REDUCE) == {"cudaLaunchKernel": 4, "time outside any operator": 396}
    # Only the other ranks' traces can tell the all-reduce's transfer from its wait.
    assert work_in(summary, ALL_REDUCE) == {}


def test_edges_and_work_give_the_recorded_ends_again(summary):
    edges, end = summary.graph.edges.unpacked(), summary.graph.nodes.unpacked().end
    for node in set(range(len(end))) - {ORIGIN, ALL_REDUCE}:
        incoming = edges.target == node
        begin = max(in_us(end[edges.source[incoming]] + edges.delay[incoming]))
        assert begin + sum(work_in(summary, node).values()) == end[node] / 1000
