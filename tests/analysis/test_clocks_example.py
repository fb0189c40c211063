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
