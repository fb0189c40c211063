import pytest

from rankwise import RankwiseError
from rankwise.analysis.plan.sweeps import plans_of

NOTHING = dict.fromkeys(("data_parallel", "bandwidth", "bucket_mb", "microbatches", "schedule", "move_layers"))


def options_of(**values):
    return [" ".join(plan.options()) for plan in plans_of(**NOTHING | {"overlap": ()} | values)]


@pytest.mark.parametrize("given", ["16,32", " 16, 32,", [16, 32], ["16", "32,16"], range(16, 33, 16)])
def test_several_values_in_any_form(given):
    assert options_of(data_parallel=given) == ["--data-parallel 16", "--data-parallel 32"]


def test_options_multiply():
    assert len(options_of(data_parallel="2,4,8", schedule="GPipe,ScheduleInterleaved1F1B", bucket_mb="25MB")) == 6


@pytest.mark.parametrize("rate", ["50", "50GB/s", "50 GBps", "400Gb/s", "400Gbps", "400gbit", "50000MB/s", "0.4Tbit/s"])
def test_a_rate_in_any_unit(rate):
    assert options_of(bandwidth=f"data={rate}") == ["--bandwidth data=50GB/s"]


def test_rates_share_the_last_unit_and_groups_combine():
    assert options_of(bandwidth="data=200,400Gbit/s,tensor=300") == [
        "--bandwidth data=25GB/s --bandwidth tensor=300GB/s",
        "--bandwidth data=50GB/s --bandwidth tensor=300GB/s",
    ]
    assert options_of(bandwidth={"0-2": [2, "1GiB/s"]})[1] == "--bandwidth 0,1,2=1.07374GB/s"


def test_moves_are_choices_or_made_together():
    assert options_of(move_layers=(3, 2, 1)) == ["--move-layers 3:2:1"]
    assert options_of(move_layers="3:2:1,2") == ["--move-layers 3:2:1", "--move-layers 3:2:2"]
    assert options_of(move_layers="3:2:1+3:1:1") == ["--move-layers 3:2:1 --move-layers 3:1:1"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"data_parallel": 0}, "whole numbers from 1"),
        ({"data_parallel": 2.5}, "not '2.5'"),
        ({"microbatches": "many"}, "such as 8"),
        ({"bucket_mb": float("nan")}, "megabytes from"),
        ({"bandwidth": 5}, "a group and a rate"),
        ({"move_layers": 5}, "such as 3:2:1"),
        ({"bandwidth": "50GB/s"}, "a group and a rate"),
        ({"bandwidth": "data=0"}, "a rate above 0"),
        ({"bandwidth": "data=50gb/s"}, "could be bytes or bits"),
        ({"schedule": "zero-bubble"}, "gpipe, 1f1b or interleaved"),
        ({"move_layers": "1:1:1"}, "such as 3:2:1"),
        ({"data_parallel": range(1, 30), "microbatches": range(1, 30)}, "841 combinations"),
    ],
)
def test_bad_values_get_an_example(values, words):
    with pytest.raises(RankwiseError, match=words):
        options_of(**values)
