"""Step records that are still being written, wrap round, or are damaged."""

import random

import pytest

import rankwise
from rankwise.live.follower import Follower
from rankwise.records.step_log import StepLogWriter
from tests.step_logs import RECORD, Fault, Run, simulate, write, write_rank

LATE = Run(faults=(Fault("loader", 0.03, range(200, 10_000), [1]), Fault("save", 1.0, range(40, 400, 50), [0])))


def alerts(follower):
    return [found.alert for found in follower.story.found()]


def test_following_records_as_they_come_gives_what_reading_them_at_once_does(tmp_path):
    records, draw, written = simulate(LATE), random.Random(0), [0] * 4
    follower = Follower(tmp_path)
    for now in range(10, 430, 7):
        for rank in range(4):
            count = max(min(now - draw.randrange(10), 400), written[rank], 1)
            write_rank(tmp_path, rank, records[:count, rank], 4, capacity=64, first=written[rank], ended=count == 400)
            written[rank] = count
        follower.catch_up()
    follower.finish()
    for rank in range(4):
        write_rank(tmp_path / "whole", rank, records[:, rank], 4)
    (whole := Follower(tmp_path / "whole")).finish()
    assert len(alerts(whole)) == 2
    assert alerts(follower) == alerts(whole)
    assert list(follower.warnings()) == []


def test_a_ring_that_has_wrapped_gives_its_latest_steps_and_says_so(tmp_path):
    write(LATE, tmp_path, capacity=300)
    result = rankwise.analyze(tmp_path)
    assert result.steps == 300
    assert 200 in [alert.step for alert in result.run.alerts]
    assert "100 steps were overwritten" in " ".join(result.warnings)


def test_the_writer_keeps_to_its_capacity_and_the_format(tmp_path):
    records = simulate(Run(ranks=1, steps=250))[:, 0]
    writer = StepLogWriter(tmp_path, {"rank": 0, "world_size": 1, "started_ns": 10**18}, capacity=100)
    for part in (records[:30], records[30:240], records[240:]):
        rows = [
            (step, 0, 0, end_ns, *phases, *device, *memory) for _, step, _, _, end_ns, phases, device, memory in part
        ]
        writer.write(rows, {"ended": True, "stack": ["a long frame" * 20] * 100})
    assert writer.path.read_bytes()[8192:] == records[200:].tobytes() + records[150:200].tobytes()
    assert rankwise.analyze(tmp_path).steps == 100


def test_a_rank_that_stops_writing_holds_the_others_up_only_for_a_while(tmp_path):
    records = simulate(LATE)
    for rank in range(3):
        write_rank(tmp_path, rank, records[: 50 if rank == 2 else 400, rank], 4, ended=False)
    (follower := Follower(tmp_path)).catch_up()
    assert 250 < follower.story.steps < 400
    assert (1,) in [alert.ranks for alert in alerts(follower)]
    missing, behind = follower.warnings()
    assert "No records for rank 3" in missing
    assert "lack the records of rank 2" in behind


def test_damaged_cut_and_foreign_files_are_named_and_the_rest_still_tell(tmp_path):
    write(LATE, tmp_path)
    first, _, third, fourth = sorted(tmp_path.glob("steps/*"))
    first.write_bytes(first.read_bytes()[: -5 * RECORD.itemsize - 7])
    data = third.read_bytes()
    third.write_bytes(data[:20_000] + b"\xff" * 500 + data[20_500:])
    fourth.write_bytes(b"<html>")
    result = rankwise.analyze(tmp_path)
    assert (1,) in [finding.ranks for finding in result.findings]
    assert result.missing_ranks == (3,)
    assert "damaged: 12 records of ranks 0 and 2" in " ".join(result.warnings)


@pytest.mark.parametrize("seed", range(30))
def test_random_damage_gives_an_analysis_or_a_clear_error(tmp_path, seed):
    write(Run(ranks=2, steps=60), tmp_path)
    draw = random.Random(seed)
    for path in tmp_path.glob("steps/*"):
        data = bytearray(path.read_bytes())
        for _ in range(draw.choice([1, 10, 300])):
            data[
                draw.choice([draw.randrange(200), draw.randrange(8192, len(data)), draw.randrange(8192, len(data))])
            ] = draw.randrange(256)
        path.write_bytes(data if seed % 2 else path.read_bytes()[:8192] + data[8192:])
    try:
        result = rankwise.analyze(tmp_path)
    except rankwise.RankwiseError as error:
        assert "no usable step records" in str(error) or "later rankwise" in str(error)
    else:
        result.write_html(tmp_path / "page.html")
        assert not result.conclusive or result.findings


def test_a_clock_that_is_set_back_leaves_the_run_as_long_as_its_steps(tmp_path):
    records = simulate(Run(ranks=2, steps=60))
    records["end_ns"][30:] -= 3600 * 10**9
    for rank in range(2):
        write_rank(tmp_path, rank, records[:, rank], 2)
    result = rankwise.analyze(tmp_path)
    assert result.run.wall_s == pytest.approx(59 * result.step_us / 1e6, rel=0.01)
    assert all(item.share <= 1 for item in result.run.lost)


def test_a_later_version_is_refused(tmp_path):
    write(Run(steps=20), tmp_path, header={"version": 2})
    with pytest.raises(rankwise.RankwiseError, match="later rankwise"):
        rankwise.analyze(tmp_path)
