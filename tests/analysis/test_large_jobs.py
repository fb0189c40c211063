"""A job of thousands of ranks takes paths of its own: blocks, threads and a replay by levels. Here a small one does."""

import json

import pytest

import rankwise
from rankwise.analysis.job import longest_paths
from rankwise.core import arrays, long_arrays
from rankwise.core.terminal import to_json
from tests.handmade import verdicts
from tests.simulator import Fault, Job, write_traces
from tests.simulator.runs import true_gain_us

JOBS = {
    "pipeline": Job(dp=4, tp=4, pp=2, microbatches=4, layers=2, faults=(Fault("compute", 0.5, (13,)),)),
    "experts": Job(dp=32, experts=True, layers=2, faults=(Fault("data_loading", 9000, (21,)),)),
}


def analysed(folder):
    result = rankwise.analyze(folder, cache=False, workers=1)
    return result, json.loads(to_json(result), parse_float=lambda number: round(float(number), 1))


@pytest.mark.parametrize("name", JOBS)
def test_blocks_threads_and_levels_change_nothing(name, tmp_path, monkeypatch):
    job, (fault,) = JOBS[name], JOBS[name].faults
    folder = write_traces(job, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(longest_paths, "_RANKS_FOR_LEVELS", job.world_size + 1)
        _, expected = analysed(folder)

    for module in (long_arrays, arrays, longest_paths):
        monkeypatch.setattr(module, "BLOCK", 500)
    monkeypatch.setattr(long_arrays, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(long_arrays, "usable_cores", lambda: 3)
    result, found = analysed(folder)

    assert found == expected
    assert verdicts(result) == [("straggler", fault.ranks, fault.kind)]
    assert result.findings[0].gain_us == pytest.approx(true_gain_us(job, fault), abs=0.02 * result.step_us)
