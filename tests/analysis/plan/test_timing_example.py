"""A step's length from its programs, worked by hand. Times are in any one unit.

Two replicas work for 100 and 110. They issue an all-reduce of 30 at 40 and 50, and one of 20 at 80 and 90. They need
both at 90 and 100, and update the weights after that.

    the first all-reduce    begins at 50, when the later replica issues it, and ends at 80
    the second              begins at 90, and ends at 110
    both replicas           go on at 110, with 10 left to do: the step takes 120

With transfers twice as long, the first ends at 110. The second queues behind it, and ends at 150.
"""

import numpy as np
import pytest

from rankwise.analysis.plan.links import fit_link
from rankwise.analysis.plan.program import Call, Message, Program, UnsupportedError
from rankwise.analysis.plan.timing import step_lengths_ns
from rankwise.core.collectives import Kind


def call(kind, issued, needed, transfer, **details):
    message = Message(group=0, kind=kind, size_bytes=1000, group_size=2)
    issued, needed = np.array([issued], float), np.array([needed], float)
    return Call(message, message, issued, needed, lead=0 * issued, transfer=0 * issued + transfer, **details)


def program(length, *calls):
    return Program(np.array([length], float), calls, update=np.zeros((1, len(length))))


@pytest.mark.parametrize(("slower", "step"), [(1, 120), (2, 160), (0, 110)])
def test_replicas_wait_for_the_last_and_collectives_queue(slower, step):
    first = call(Kind.ALL_REDUCE, [40, 50], [90, 100], 30 * slower, joins_replicas=True)
    second = call(Kind.ALL_REDUCE, [80, 90], [90, 100], 20 * slower, joins_replicas=True)
    assert step_lengths_ns([program([100, 110], first, second)]).tolist() == [step]


def test_a_stage_waits_for_the_one_before_and_after_it():
    """Forward 10, send 2, the last stage's 30, send 2, backward 20."""
    first = program([30], call(Kind.SEND, [10], [10], 0, route=(0, 1)), call(Kind.RECV, [10], [10], 2, route=(1, 0)))
    last = program([30], call(Kind.RECV, [0], [0], 2, route=(0, 1)), call(Kind.SEND, [30], [30], 0, route=(1, 0)))
    assert step_lengths_ns([first, last]).tolist() == [64]


def test_stages_that_each_wait_for_the_other_are_refused():
    stages = [
        program([9], call(Kind.RECV, [0], [0], 1, route=route[::-1]), call(Kind.SEND, [5], [5], 0, route=route))
        for route in ((0, 1), (1, 0))
    ]
    with pytest.raises(UnsupportedError, match="cannot be put in one order"):
        step_lengths_ns(stages)


def test_a_link_is_fitted_to_its_transfers_and_grows_with_the_bus_factor():
    """On 2 ranks an all-reduce sends its size once, and on 4 one and a half times. A tree of 4 is twice as deep."""
    messages = [Message(0, Kind.ALL_REDUCE, size_bytes, 2) for size_bytes in (1e6, 8e6)]
    link = fit_link([(message, 40_000 + message.size_bytes / 10) for message in messages], is_gloo=False, lean=0)
    assert link.latency_ns == pytest.approx(40_000)
    assert link.time_ns(Message(0, Kind.ALL_REDUCE, 2e6, 4)) == pytest.approx(80_000 + 300_000)
