import copy
import pickle

import pytest
import torch
from torch import nn

from rankwise import kernels

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = torch.arange(6)[None]


def language_model(family, **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SMALL if family == "gpt2" else DECODER) | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_curve(model, loss_of):
    torch.manual_seed(1)
    optimizer, curve = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5), []
    tokens = torch.randint(50, (4, 12))
    for _ in range(20):
        optimizer.zero_grad()
        curve.append(loss_of(model, tokens))
        curve[-1].backward()
        optimizer.step()
    return torch.stack(curve).detach()


@pytest.mark.parametrize(
    ("family", "fuse_head", "words"),
    [
        ("llama", True, "5 x LlamaRMSNorm -> rankwise.kernels.RMSNorm (llama)"),
        ("qwen3", False, "9 x Qwen3RMSNorm -> rankwise.kernels.RMSNorm (llama)"),
        ("gemma2", False, "9 x Gemma2RMSNorm -> rankwise.kernels.RMSNorm (gemma)"),
        ("olmo2", False, "9 x Olmo2RMSNorm -> rankwise.kernels.RMSNorm (torch)"),
        ("gpt2", True, "5 x LayerNorm -> rankwise.kernels.LayerNorm"),
    ],
)
def test_a_hugging_face_model_trains_as_before(family, fuse_head, words):
    stock, model = language_model(family), language_model(family)
    parameters = dict(model.named_parameters())
    report = kernels.patch(model, fuse_head=fuse_head)
    assert words in str(report) and f"kernels.{'linear_' * fuse_head}cross_entropy" in str(report)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert all(each is parameters[name] for name, each in model.named_parameters())
    assert kernels.patch(model, fuse_head=fuse_head).changed == ()
    model = copy.deepcopy(model)
    curves = [loss_curve(each, lambda own, x: own(x, labels=x, num_items_in_batch=40).loss) for each in (model, stock)]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert curves[0][-1] < 0.95 * curves[0][0]
    assert (model(TOKENS, labels=TOKENS).logits is None) == fuse_head
    torch.testing.assert_close(
        *(tuple(each.eval()(TOKENS, labels=TOKENS)[:2]) for each in (model, stock)), rtol=1e-2, atol=1e-2
    )


def test_a_head_with_something_after_it_is_not_fused():
    model = language_model("gemma2")
    with pytest.raises(kernels.KernelError, match="with nothing after it"):
        kernels.patch(model, fuse_head=True)
    kernels.patch(model := language_model("llama"), fuse_head=True)
    for change in (torch.Tensor.mul, torch.Tensor.mul_):
        hook = model.lm_head.register_forward_hook(lambda *own, change=change: change(own[2], 2))
        with hook, pytest.raises(kernels.KernelError, match="changes its logits"):
            model(TOKENS, labels=TOKENS)


def test_a_head_or_a_loss_that_is_replaced_after_patching():
    stock, model = language_model("llama"), language_model("llama")
    kernels.patch(model, fuse_head=True)
    for each in (stock, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(60, mean_resizing=False)
    true = stock(TOKENS, labels=TOKENS)
    with pytest.warns(UserWarning, match="lm_head was replaced"):
        torch.testing.assert_close(model(TOKENS, labels=TOKENS)[:2], true[:2])
    assert len(kernels.patch(model, fuse_head=True).changed) == 1
    fused = model(TOKENS, labels=TOKENS)
    assert fused.logits is None
    torch.testing.assert_close(fused.loss, true.loss)
    model.loss_function = lambda logits, **_: logits.sum()
    torch.testing.assert_close(model(TOKENS, labels=TOKENS).loss, true.logits.sum())


def test_a_loss_that_the_model_never_calls_is_not_reported_as_swapped():
    model = language_model("bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    with pytest.raises(kernels.KernelError, match="calls its loss_function"):
        kernels.patch(model, fuse_head=True)
    assert "left 1 x BartForCausalLM's loss" in str(kernels.patch(model))


def test_a_model_still_knows_its_own_norms_when_it_initialises_them():
    with torch.device("meta"):
        model = language_model("qwen3_next", num_hidden_layers=0)
    assert "(gemma)" in str(kernels.patch(model))
    model = pickle.loads(pickle.dumps(model)).to_empty(device="cpu")
    model.init_weights()
    assert isinstance(model.model.norm, kernels.RMSNorm) and not model.model.norm.weight.any()


class OddRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(16)), 1e-6

    def forward(self, x):
        wide = x.float()
        return (wide / (wide.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight).to(x.dtype)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Embedding(50, 16), nn.LayerNorm((12, 16)), nn.RMSNorm(16), OddRMSNorm(), ChannelsFirst(12)]
        layers += [nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), nn.Linear(16, 50)]
        self.body, self.loss = nn.Sequential(*layers), nn.CrossEntropyLoss(torch.rand(50), label_smoothing=0.1)

    def forward(self, x):
        return self.loss(self.body(x).mT, x)


def test_a_plain_model_trains_as_before_and_look_alikes_are_left():
    report = kernels.patch(model := Plain())
    assert [each.was for each in report.changed] == [
        "LayerNorm",
        "RMSNorm",
        "LayerNorm",
        "LayerNorm",
        "CrossEntropyLoss",
    ]
    assert [each.was for each in report.skipped] == ["OddRMSNorm", "ChannelsFirst"]
    curves = [loss_curve(each, Plain.__call__) for each in (pickle.loads(pickle.dumps(model)), Plain())]
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = language_model("llama")
        assert len(kernels.patch(model).changed) == 6
        assert model.model.norm(torch.empty(2, 32)).is_meta
    assert not kernels.RMSNorm(4, style="gemma").weight.any()
