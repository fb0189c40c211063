"""The executor follows its module through any change, or refuses it."""

import random
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rankwise.graph import GraphError, ParallelExecutor

GLOBALS = {"scale": 1.0}


class Model(nn.Module):
    of_the_class = 1.0

    def __init__(self, effect=lambda model, output: None):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU()) for _ in range(2))
        self.config, self.weights, self.array = SimpleNamespace(scale=1.0), [1.0, 1.0], np.ones(1)
        self.temperature, self.constant, self.effect = 1.0, torch.zeros(4), effect
        self.table, self.number = UserDict(scale=1.0), torch.ones(())
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        scale = self.config.scale * self.of_the_class * GLOBALS["scale"] * float(self.array[0]) / self.temperature
        scale *= self.table["scale"] * self.number.item()
        outputs = [tower(x) * weight for tower, weight in zip(self.towers, self.weights, strict=False)]
        output = sum(outputs) * scale + self.constant + self.shift
        self.effect(self, output)
        return output


CHANGES = {
    "assigned weights": lambda model, _: model.load_state_dict(Model().state_dict(), assign=True),
    "data": lambda model, _: setattr(model.towers[0][0].weight, "data", torch.ones(4, 4)),
    "attribute": lambda model, _: setattr(model, "temperature", 2.0),
    "a submodule's attribute": lambda model, _: setattr(model.towers[1][1], "negative_slope", 5.0),
    "submodule": lambda model, _: model.towers[0].__setitem__(1, nn.Tanh()),
    "removed submodule": lambda model, _: model.towers.pop(0),
    "class": lambda model, _: setattr(model.towers[0][1], "__class__", nn.Sigmoid),
    "forward": lambda model, _: setattr(model.towers[0], "forward", torch.sin),
    "buffer": lambda model, _: setattr(model, "shift", torch.ones(4)),
    "tensor": lambda model, _: setattr(model, "constant", torch.ones(4)),
    "tensor in place": lambda model, _: model.constant.add_(1),
    "list": lambda model, _: model.weights.__setitem__(0, 3.0),
    "object": lambda model, _: setattr(model.config, "scale", 3.0),
    "mapping": lambda model, _: model.table.update(scale=3.0),
    "a tensor read as a number": lambda model, _: model.number.fill_(3),
    "array": lambda model, _: model.array.fill(3),
    "class attribute": lambda _, patch: patch.setattr(Model, "of_the_class", 3.0),
    "global": lambda _, patch: patch.setitem(GLOBALS, "scale", 3.0),
}


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, monkeypatch):
    model, x = Model(), torch.randn(8, 4)
    executor = ParallelExecutor(model, x, 2, inline_below_us=0)
    before = executor(x)
    CHANGES[change](model, monkeypatch)
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(executor(x), model(x))
    exports = executor._exports
    executor(x)
    assert (executor.branches > 0, executor._exports) == (True, exports)


def test_hooks_run_at_every_call_and_the_graph_comes_back_without_them():
    model, x, seen = Model(), torch.randn(8, 4), []
    executor = ParallelExecutor(model, x, 2, inline_below_us=0)
    for register in (model.towers[0].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda _module, _inputs, output: seen.append(output.sum().item()) or output * 2):
            expected, calls = model(x), len(seen)
            torch.testing.assert_close([executor(x), executor(x)], [expected] * 2)
            assert seen == seen[:calls] * 3
        seen.clear()
    model.temperature = 2.0 / 2  # an equal value is no change
    torch.testing.assert_close(executor(x), model(x))
    assert executor._exports == 2


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda model, output: setattr(model, "constant", output[0]), "assigns to constant"),
        (lambda model, output: setattr(model, "last", output), "assigns to last"),
        (lambda model, output: setattr(model.config, "last", output), r"assigns to config\.last"),
        (lambda model, output: model.weights.append(output), "assigns to weights"),
        (lambda model, _: GLOBALS.update(scale=GLOBALS["scale"] + 1), r"assigns to GLOBALS\.scale"),
        (lambda *_: random.random(), "random numbers"),
        (lambda *_: np.random.rand(), "random numbers"),
    ],
)
def test_state_that_forward_assigns_is_refused_and_left_as_it_was(effect, words):
    model = Model(effect)
    with pytest.raises(GraphError, match=words):
        ParallelExecutor(model, torch.ones(8, 4), 2)
    assert (vars(model.config), model.weights, GLOBALS) == ({"scale": 1}, [1, 1], {"scale": 1})


def test_large_values_that_no_code_names_are_not_watched():
    model = Model()
    model.vocabulary = dict.fromkeys(range(1_100_000))
    assert ParallelExecutor(model, torch.ones(8, 4), 2, inline_below_us=0).branches


def test_a_hugging_face_model_gets_a_graph():
    from transformers import BertConfig, BertModel

    sizes = {
        "hidden_size": 8,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "vocab_size": 9,
    }
    model, ids = BertModel(BertConfig(**sizes)).eval(), torch.tensor([[1, 2, 3]])
    executor = ParallelExecutor(model, ids, 2, inline_below_us=0)
    for _ in range(2):
        torch.testing.assert_close(executor(ids).last_hidden_state, model(ids).last_hidden_state)
    assert (executor.branches > 0, executor._exports) == (True, 1)


def test_a_tensor_that_forward_changes_in_place_goes_on_changing():
    for name in ("shift", "constant"):
        models = [Model(lambda model, _, name=name: getattr(model, name).add_(1)) for _ in range(2)]
        models[0].load_state_dict(models[1].state_dict())
        executor = ParallelExecutor(models[0], x := torch.ones(8, 4), 2, inline_below_us=0)
        torch.testing.assert_close([executor(x) for _ in range(3)], [models[1](x) for _ in range(3)])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_recurrent_layers_and_padded_transformers_give_the_modules_results():
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True]] * 2)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    for model, inputs in ((nn.LSTM(4, 4), (x,)), (encoder, (x,)), (encoder, (x, None, padding))):
        executor = ParallelExecutor(model.eval(), inputs, 2, inline_below_us=0)
        torch.testing.assert_close(executor(*inputs), model(*inputs))
