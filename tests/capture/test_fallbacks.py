"""A later PyTorch may drop or change any private API. The trace is still recorded, and says what it lacks."""

import warnings
from operator import attrgetter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.capture import internals
from tests.ranks import run_ranks
from tests.recorded import recorded, step_numbers, trace

NO_IDS = "ids and records of collectives"


def changed(*_, **__):
    raise TypeError("incompatible function arguments")


def train(_):
    model = torch.nn.Linear(2, 2)
    optimiser = torch.optim.SGD(model.parameters())
    for _ in range(14):
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(total := torch.ones(1))
        optimiser.step()
    return total.item()


def with_a_change(rank, folder, path):
    holder, _, name = path.rpartition(".")
    owner = attrgetter(holder)(torch) if holder else internals
    mock.patch.object(owner, name, changed).start()
    return recorded(rank, train, folder, {})


@pytest.mark.parametrize(
    ("path", "lacks"),
    [
        ("_C._dispatch_keyset_full_after", NO_IDS),
        ("_C.DispatchKeySet.raw_repr", NO_IDS),
        ("_C._dispatch_get_all_op_names", NO_IDS),
        ("distributed.ProcessGroup.unbox", NO_IDS),
        ("distributed.Work.unbox", NO_IDS),
        ("global_ranks", NO_IDS),
        ("module_call", "only call a model"),
        ("world_store", "windows on request"),
        ("profiler_config", "helper threads"),
        ("_skip_frames", None),
    ],
)
def test_a_changed_api_costs_only_its_part(tmp_path, path, lacks):
    assert run_ranks(with_a_change, 2, tmp_path, path) == [2, 2]
    assert step_numbers(trace(tmp_path, 1)) == list(range(5, 13))
    result = rankwise.analyze(tmp_path)
    assert result.collectives.matched == 8
    said = [warning for warning in result.warnings if "lacks" in warning]
    assert [lacks in warning and "incompatible" in warning for warning in said] == ([True] if lacks else [])


def through_start_and_stop(rank, folder):
    class Documented:
        def __init__(self, **options):
            profiler = stock(**options)
            self.start, self.stop, self.export_chrome_trace = (
                profiler.start,
                profiler.stop,
                profiler.export_chrome_trace,
            )

    stock, torch.profiler.profile = torch.profiler.profile, Documented
    internals.marker = internals._public_marker
    return recorded(rank, train, folder, {})


def test_the_documented_part_of_the_profiler_is_enough(tmp_path):
    run_ranks(through_start_and_stop, 2, tmp_path)
    result = rankwise.analyze(tmp_path)
    assert result.steps == 8
    assert result.collectives.matched == 8


def with_a_profiler_that_warns(rank, folder):
    class Talkative(torch.profiler.profile):
        def prepare_trace(self):
            warnings.warn("Warning: Profiler clears events at the end of each cycle.", stacklevel=1)
            super().prepare_trace()

    torch.profiler.profile = Talkative
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        recorded(rank, train, folder, {})
    return [str(warning.message) for warning in shown if "clears events" in str(warning.message)]


def test_the_job_is_not_shown_a_warning_about_cycles_that_it_does_not_have(tmp_path):
    assert run_ranks(with_a_profiler_that_warns, 2, tmp_path) == [[], []]
    assert step_numbers(trace(tmp_path, 1)) == list(range(5, 13))


def without_a_profiler(rank, folder):
    torch.profiler.profile = changed
    return recorded(rank, train, folder, {})


def test_with_no_profiler_the_job_runs_and_the_report_says_why_there_is_no_trace(tmp_path):
    assert run_ranks(without_a_profiler, 2, tmp_path) == [2, 2]
    result = rankwise.analyze(tmp_path)
    assert any("lacks traces (TypeError: incompatible" in warning for warning in result.warnings)
    assert "Profile the job with rankwise record" not in result.verdict
