"""Random models: layers joined by branches, skips, shared weights, in-place ops and ops that mix samples."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def add_in_place(a, b):
    total = a * 2
    total += b
    return total.relu_()


def write_through_a_view(a, b):
    total = a + 1
    before = total * 0.5
    total[:, :3].mul_(b[:, 3:].detach()).add_(b[:, :3])
    return total + before.detach()


def fill_columns(a, b):
    filled = a.new_zeros(a.shape)
    filled[:, ::2], filled[:, 1::2] = a[:, :3], b[:, :3]
    return filled


def without_grad(a, b):
    with torch.no_grad():
        gate = b.sigmoid()
    return a * gate


SEPARATE = [
    add_in_place,
    write_through_a_view,
    fill_columns,
    without_grad,
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: torch.cat([a, b], 1)[:, 3:9],
    lambda a, b: torch.stack([a, b], 0).mean(0),
    lambda a, b: (a.t().reshape(2, -1) * b.t().reshape(2, -1)).view(WIDTH, -1).t(),
    lambda a, b: torch.bmm(a.view(-1, 2, 3), b.reshape(-1, 3, 2)).flatten(1).repeat(1, 2)[:, :WIDTH],
    lambda a, b: torch.cat(a.chunk(2, -1)[::-1], -1) * b.softmax(-1),
    lambda a, b: a.max(1, keepdim=True).values + b,
    lambda a, b: checkpoint(lambda x, y: x.sin() * y, a, b, use_reentrant=False),
]
MIXING = [
    lambda a, b: a - b.mean(0),
    lambda a, b: a + b.flip(0),
    lambda a, b: a.cumsum(0) * 0.2 + b,
    lambda a, b: a.softmax(0) + b,
    lambda a, b: (a @ a.t()).softmax(-1) @ b,
    lambda a, b: a / a.shape[0] + b * torch.arange(b.shape[0], device=b.device)[:, None] / 4,
    lambda a, b: a.reshape(WIDTH, -1).t() + b,
    lambda a, b: a.t().reshape(-1, WIDTH) + b,
    lambda a, b: a + b[:1],
    lambda a, b: a.roll(1) + b,
    lambda a, b: a / (1 + b.abs().max()),
    lambda a, b: torch.cat([a, b]).view(-1, 2, WIDTH).sum(1),
    lambda a, b: F.layer_norm(a, a.shape) + b,
    lambda a, b: F.pad(a, (0, 0, 1, -1)) + b,
    lambda a, b: torch.einsum("bi,ci,cj->bj", a, a, b) / 20,
]


class RandomModel(nn.Module):
    """Each step joins two earlier values and puts the result through a layer, which steps may share."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(1 + max(step[0] for step in steps)))

    def forward(self, x):
        values = [x]
        for layer, join, first, second in self.steps:
            values.append(self.layers[layer](join(values[first], values[second])).tanh())
        return values[-1], values[len(values) // 2]


@st.composite
def models(draw, joins):
    """A model, and one or two of its layers at which to cut."""
    steps, layers = [], 0
    for index in range(draw(st.integers(3, 7))):
        layer = layers if index < 3 else draw(st.integers(0, layers) | st.just(layers))
        layers = max(layers, layer + 1)
        steps.append((layer, draw(st.sampled_from(joins)), index, draw(st.integers(0, index))))
        if index > 2 and draw(st.booleans()):
            steps[-1] = (*steps[-1][:2], draw(st.integers(0, index)), steps[-1][3])
    cuts = draw(st.lists(st.integers(1, layers - 1), min_size=1, max_size=2, unique=True))
    return RandomModel(steps), [f"layers.{cut}" for cut in sorted(cuts)]
