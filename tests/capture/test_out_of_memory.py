import pytest
import torch

import rankwise
from rankwise.capture import internals
from rankwise.capture.census import Census
from rankwise.capture.out_of_memory import OutOfMemoryWatch
from rankwise.records.run_folder import snapshot_path
from tests.snapshots import MB, Allocator, train


def test_the_census_names_tensors_and_keeps_none_alive():
    model = torch.nn.Sequential(torch.nn.ModuleList([torch.nn.Linear(7, 11, bias=False)]))
    model[0][0](torch.ones(7)).sum().backward()
    weight, gradient = model[0][0].weight.data_ptr(), model[0][0].weight.grad.data_ptr()
    census = Census(notes_frees=True)
    model.zero_grad()
    census.stop()
    found = {tensor.address: tensor for tensor in census.tensors}
    assert found[weight][2:] == (308, "parameters", "Sequential/Linear", None)
    assert found[gradient].category == "gradients"
    assert found[gradient].freed_us


def test_a_snapshot_is_saved_at_most_once_a_minute_and_for_the_error_that_ends_the_job(tmp_path, monkeypatch):
    """With a stand-in for CUDA's allocator, which keeps no history, as under `watch`."""
    observers, state = [], train(Allocator()).snapshot() | {"device_traces": [[]]}
    monkeypatch.setattr(internals, "when_cuda_starts", lambda callback: callback())
    monkeypatch.setattr(internals, "on_out_of_memory", observers.append)
    monkeypatch.setattr(internals, "allocator_snapshot", lambda: state)
    watch = OutOfMemoryWatch()
    for _ in range(2):
        watch.start(tmp_path, with_history=False)
    (observer,) = observers
    observer(0, 50 * MB, 2000 * MB, MB)
    observer(0, 70 * MB, 2000 * MB, MB)
    finding = rankwise.memory(tmp_path).findings[0]
    assert (finding.requested_bytes, finding.cause) == (50 * MB, "outside_allocator")
    assert "test_out_of_memory.py" in finding.line
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        watch._save_if_fatal()
    assert rankwise.memory(tmp_path).findings[0].requested_bytes == 70 * MB


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_runs_out_leaves_a_snapshot(tmp_path):
    model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
    with rankwise.profile(tmp_path, on_request=True, memory=True), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    result = rankwise.memory(snapshot_path(tmp_path, 0))
    assert result.findings[0].requested_bytes == 1 << 42
    assert result.ranks[0].by_category["parameters"] >= model.weight.nbytes
