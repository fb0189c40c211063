"""The shapes tell a rank with more work from a slower device."""

import pytest

import rankwise
from tests.handmade import collective, kernel, launch, save_ranks, span, step

USUAL_US = 10_000  # for a product of 4,096 rows


def analyse(folder, products_of):
    """`products_of` gives the rows and the microseconds of each product that a rank runs in a step."""
    events_by_rank, start = [[] for _ in range(4)], 0
    for number in range(8):
        length = max(sum(time for _, time in products_of(rank, number)) for rank in range(4)) + 200
        for rank, events in enumerate(events_by_rank):
            events.append(step(number, start, length))
            now = start + 20
            for index, (rows, time) in enumerate(products_of(rank, number)):
                link, called = 100 * number + index, start + 5 + 10 * index
                inputs = {"Input Dims": [[rows, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
                events += [span("cpu_op", "aten::mm", called, 6, **inputs), launch(called + 1, link)]
                events.append(kernel("gemm", now, time, correlation=link))
                now += time
            events.append(launch(start + 100, link + 1))
            events.append(collective(now + 2, start + length - now - 10, range(4), correlation=link + 1))
        start += length
    return rankwise.analyze(save_ranks(folder, events_by_rank))


def test_longer_inputs_are_shared_out(tmp_path):
    (found,) = analyse(tmp_path, lambda rank, _: [(8192, 2 * USUAL_US) if rank == 2 else (4096, USUAL_US)]).findings
    assert "hardware is not at fault" in found.advice
    assert found.gain_us == pytest.approx(0.75 * USUAL_US, rel=0.01)


def test_a_little_more_work_does_not_clear_a_slow_device(tmp_path):
    (found,) = analyse(tmp_path, lambda rank, _: [(4352, 17_000) if rank == 2 else (4096, USUAL_US)]).findings
    assert found.ranks == (2,)
    assert "rankwise doctor" in found.advice
    assert found.gain_us == pytest.approx(7000 - 625 / 4, rel=0.01)


def test_passes_that_one_rank_adds_now_and_then_need_not_be_shared_out(tmp_path):
    result = analyse(tmp_path, lambda rank, number: [(4096, USUAL_US)] * (5 if rank == 0 and number in (3, 6) else 1))
    assert result.findings[0].steps == (3, 6)
    assert "evaluates" in result.findings[0].advice
    assert result.findings[0].gain_us == pytest.approx(2 * 4 * USUAL_US / 8, rel=0.01)
