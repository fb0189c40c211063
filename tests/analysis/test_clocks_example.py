"""Clock offsets, worked by hand: three ranks, of which the first and the last share no collective.

These are the ends of the all-reduces, in microseconds on each rank's own clock:

               group (0, 1)            group (1, 2)
    rank 0     1000   2000   3000
    rank 1     1300   2300   3340      4300   5300   6300
    rank 2                             4200   5200   6200
    apart      +300   +300   +340      -100   -100   -100

Rank 1's clock is ahead of rank 0's by the median, 300 us, so the one stray end changes nothing. Rank 2's is 100 us
behind rank 1's, which puts it 200 us ahead of rank 0's.
"""

from rankwise.pipeline.load import find_files, load
from rankwise.pipeline.workers import ReadSettings
from tests.handmade import collective, save_ranks, step


def all_reduces(ends_us, members, length_us=500):
    return [collective(end - length_us, length_us, members, group=str(members[0])) for end in ends_us]


def clocks_of(folder, collectives_by_rank):
    ranks = [[step(1, 0, 7000), *collectives] for collectives in collectives_by_rank]
    return load(find_files(save_ranks(folder, ranks)), None, ReadSettings()).study.matchings[0].clocks


def test_offsets_are_median_differences_added_up_along_the_links(tmp_path):
    clocks = clocks_of(
        tmp_path,
        [
            all_reduces([1000, 2000, 3000], (0, 1)),
            all_reduces([1300, 2300, 3340], (0, 1)) + all_reduces([4300, 5300, 6300], (1, 2)),
            all_reduces([4200, 5200, 6200], (1, 2)),
        ],
    )
    assert clocks.offset.tolist() == [0, 300_000, 200_000]
    assert clocks.aligned.all()


def test_a_late_start_is_no_clock_offset(tmp_path):
    """Rank 1 starts each all-reduce 400 us after rank 0, but they end together."""
    ends_us = [1000, 2000, 3000]
    clocks = clocks_of(tmp_path, [all_reduces(ends_us, (0, 1)), all_reduces(ends_us, (0, 1), length_us=100)])
    assert clocks.offset.tolist() == [0, 0]


def test_sends_that_end_late_are_no_clock_offset(tmp_path):
    """Rank 1's clock is 300 us ahead. Sends end only when they are waited for, at the end of the step."""
    ranks = [[step(1, 0, 7000)], [step(1, 300, 7000)]]
    for turn in range(6):
        sender, receiver, sent_us = turn % 2, 1 - turn % 2, 1000 * turn
        send_start, recv_end = sent_us + 300 * sender, sent_us + 20 + 300 * receiver
        sent = {"kind": "send", "stream": 30 + turn, "Dst Rank": receiver}
        ranks[sender].append(collective(send_start, 6000 + 700 * sender - send_start, (0, 1), **sent))
        ranks[receiver].append(collective(recv_end - 15, 15, (0, 1), kind="recv", **{"Src Rank": sender}))
    study = load(find_files(save_ranks(tmp_path, ranks)), None, ReadSettings()).study
    assert study.matchings[0].clocks.offset.tolist() == [0, 300_000]
