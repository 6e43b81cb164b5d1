"""Small models, each with a trait that pipelining or tensor parallelism could get wrong."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 23


def mlp(*widths, dropout=0.0):
    layers = [
        each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh(), nn.Dropout(dropout))
    ]
    return nn.Sequential(*layers[:-2])


def rows(batch=8):
    return torch.randn(batch, 6), torch.randint(4, (batch,))


def text(batch=8, length=5):
    """Rows have unequal numbers of counted labels, so a mean of per-row means is wrong."""
    labels = torch.randint(VOCAB, (batch, length))
    labels[0, 1:] = -100
    return torch.randint(VOCAB, (batch, length)), labels


class Block(nn.Module):
    """Attention with a norm and a learnt bias for its heads, and a gated MLP."""

    def __init__(self, heads=4, key_heads=2):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 4 * count) for count in (heads, key_heads, key_heads))
        self.head_norm, self.head_bias = nn.LayerNorm(4), nn.Parameter(torch.randn(heads, 1, 4))
        self.out, self.norm = nn.Linear(4 * heads, 16), nn.LayerNorm(16)
        self.gate, self.up, self.down = nn.Linear(16, 24), nn.Linear(16, 24, bias=False), nn.Linear(24, 16, bias=False)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            self.head_norm(q) + self.head_bias, k, v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class TiedTransformer(nn.Module):
    def __init__(self, **heads):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCAB, 16), nn.Embedding(12, 16)
        self.blocks = nn.Sequential(Block(**heads), Block(**heads))
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(16, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.blocks(x)).transpose(1, 2)


class Skips(nn.Module):
    """The first layer's result, which is not contiguous, and a mask made from it go past the middle stages."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        first = self.a(x).t()
        mask = first > 0
        return (self.d(self.c(self.b(first.t()).tanh()).tanh() * mask.t()) + first.t() + x)[:, :4]


class Filled(nn.Module):
    """A tensor that gets its gradient through a write, after it was made, and a layer that caches its weights."""

    def __init__(self):
        super().__init__()
        self.a, self.recurrent, self.b = nn.Linear(6, 3), nn.GRU(6, 5), nn.Linear(5, 4)

    def forward(self, x):
        filled = torch.zeros_like(x)
        filled[:, :3] = self.a(x)
        return self.b(self.recurrent(filled[None])[0][0])


def with_batch_norm():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def with_a_transposed_tie():
    model = mlp(6, 8, 6)
    model[3].weight = nn.Parameter(model[0].weight.t())
    return model


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        x = self.a(x)
        return self.b(x if x.sum() > 0 else -x)


def mistral():
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    return MistralForCausalLM(MistralConfig(**sizes, num_key_value_heads=2, sliding_window=4, tie_word_embeddings=True))
