"""A small Llama-style language model, written the way most reference implementations are."""

import torch
from torch import nn
from torch.nn import functional


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x):
        wide = x.float()
        normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * normal.to(x.dtype)


def rotated(x, turns):
    """Rotary position embedding of [batch, tokens, heads, width]."""
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, turns):
        normal = self.attention_norm(x)
        q, k, v = (layer(normal).unflatten(-1, (self.heads, -1)) for layer in (self.query, self.key, self.value))
        by_head = (each.transpose(1, 2) for each in (rotated(q, turns), rotated(k, turns), v))
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(-2))
        normal = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    def __init__(self, vocabulary, width, layers, heads):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.loss = nn.CrossEntropyLoss()
        self.pairs = width // heads // 2

    def forward(self, tokens):
        """The loss of predicting each token from those before it."""
        frequencies = 10_000 ** -(torch.arange(self.pairs, device=tokens.device) / self.pairs)
        angles = torch.arange(tokens.shape[1] - 1, device=tokens.device)[:, None, None] * frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, turns)
        return self.loss(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())
