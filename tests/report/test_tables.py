"""The tables that the terminal shows."""

import rankwise
from tests.handmade import kernel, save_ranks
from tests.simulator import Fault, Job, write_traces


def test_the_top_kernels_are_the_jobs_and_not_a_sum_of_each_ranks_ten(cli, tmp_path):
    """`common` is the eleventh on both ranks, and the first over the job."""
    events = [
        [*(kernel(f"own{rank}_{number}", 100 * number, 50) for number in range(10)), kernel("common", 2000, 40)]
        for rank in range(2)
    ]
    first = rankwise.analyze(save_ranks(tmp_path, events)).top_kernels[0]
    assert (first.name, first.count, first.mean_us) == ("common", 1, 40)
    printed = cli("analyze", tmp_path, "--verbose").stdout
    assert printed.partition("Top kernels")[2].splitlines()[2].split() == ["common", "1", "40.0", "us"]
    assert "Made others wait" not in printed


def test_a_diff_says_what_grew_on_which_rank(cli, healthy, tmp_path):
    write_traces(Job(faults=(Fault("data_loading", 10_000, (2,)),)), tmp_path)
    grown = rankwise.diff(healthy, tmp_path).rank_work[0]
    assert (grown.rank, round(grown.change_us, -3), round(grown.others_change_us, -3)) == (2, 10_000, 0)
    assert "DataLoader" in cli("diff", healthy, tmp_path).stdout.partition("Changes on one rank")[2]
