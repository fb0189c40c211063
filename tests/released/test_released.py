"""What a release has stored opens, whole, in every later one. `make.py` wrote each folder here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import rankwise
from rankwise import checkpoint, history
from rankwise.embedding import KVEmbedding, RowWiseAdagrad, Table
from rankwise.history.storage import tokens
from rankwise.history.storage.store import Store

RELEASES = [path for path in sorted(Path(__file__).parent.iterdir()) if (path / "history.json").exists()]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_there_is_a_release():
    assert RELEASES


def test_the_table_has_every_committed_row(stored):
    expected = torch.cat([torch.arange(200.0).view(40, 5), torch.full((2, 5), 0.5)])
    expected[:5] = -1
    ids = [*range(40), -1, 2**63 - 1]
    for _ in range(2):  # the first opening may migrate it
        with Table(stored / "table") as table:
            assert sorted(table.ids().tolist()) == sorted(ids)
            assert torch.equal(table.get(ids, with_state=True), expected)
            assert table.get(50).tolist() == pytest.approx([-0.04224503, 0.29959422, 0.21631938, 0.32629234])  # unseen


def test_the_checkpoints_fill_a_model_its_optimisers_and_plain_values(stored):
    with Table(stored / "new", 2, state_width=1) as table:
        model = nn.Sequential(KVEmbedding(table), nn.Linear(2, 2))
        optimizer, sparse = torch.optim.SGD(model.parameters(), 1, momentum=0.1), RowWiseAdagrad(model, 1)
        state = {"model": model, "optimizer": optimizer, "sparse": sparse, "uneven": torch.zeros(10)}
        state |= {"seen": {}, "pair": None, "step": 0}
        checkpoints = checkpoint.Checkpoints(stored / "checkpoints")
        assert checkpoints.steps() == [10, 20]
        assert checkpoints.load_latest(state) == state["step"] == 20
        assert checkpoint.load(state, stored / "checkpoints/step-10") == checkpoint.loading.Loaded(True, ())
        assert table.get(range(4), with_state=True).tolist() == [[1] * 3, [2] * 3] * 2
    for value, parameter in enumerate(model[1].parameters(), 1):
        assert parameter.eq(value / 2).all()
        assert optimizer.state[parameter]["momentum_buffer"].eq(value).all()
    assert (optimizer.param_groups[0]["lr"], sparse.param_groups[0]["lr"]) == (0.5, 0.25)
    assert state["uneven"].tolist() == list(range(10))
    assert state["seen"] == {3: "three", (1, "a"): 2.5}
    assert (state["pair"][0].tolist(), state["pair"][0].dtype, state["pair"][1]) == ([1, 1], torch.bfloat16, "text")


def test_the_history_has_every_row_and_note(stored):
    store = stored / "history"
    rows = history.query("SELECT * FROM results ORDER BY batch, position", store).to_pylist()
    assert json.loads(json.dumps(rows, default=str)) == json.loads((stored / "history.json").read_text())
    found = history.check(store)
    assert (found.series, found.regressions) == (2, ())
    assert [(event.commit, event.after, event.note) for event in found.accepted] == [("c5", 20, "meant")]
    assert history.export(stored / "public.csv", store, format="csv") == len(rows) - 1
    assert [runner.name for runner in tokens.runners(Store(store)).values()] == ["runner"]


def test_the_traces_name_the_late_rank(stored):
    result = rankwise.analyze(stored / "recording")
    assert (result.steps, result.findings[0].ranks) == (6, (1,))
    assert result.findings[0].gain_us == pytest.approx(30_000, rel=0.1)


def test_the_collective_log_names_the_late_rank_and_no_hang(stored):
    result = rankwise.analyze(stored / "recording/collectives")
    assert (result.source, result.findings[0].ranks) == ("collectives", (1,))
    assert result.findings[0].gain_us == pytest.approx(30_000, rel=0.1)
    assert rankwise.hang(stored / "recording").culprits == ()
