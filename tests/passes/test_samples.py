"""Each rule about samples, against the op itself on the whole batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cost_models.schedule import StageCost
from fxsplit.backends.local import HOST
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import capture
from fxsplit.devices import CPU
from fxsplit.lower.outer_graph import Target, lower
from fxsplit.lower.partition import Place
from fxsplit.passes.batching import find_batching
from fxsplit.runtime.batch import Batch
from tests.support import assert_close

N = 4  # Every dimension is as long as the batch, so that a rule which confuses two still runs.
INDEX = torch.tensor([2, 0, 3, 3])
TABLE = torch.randn(N, N)
KERNEL = torch.randn(N, N, 3, 3)
EXPERTS = torch.randn(N, 2 * N, 2 * N).bfloat16()


def by_experts(x, put_back, counted=lambda chosen, order: chosen[order]):
    """An expert layer written by hand, in which each row of ``x`` goes to two of four experts."""
    rows = x.reshape(-1, 2 * N)
    order = (chosen := rows[:, :N].topk(2).indices.flatten()).argsort()
    offsets = counted(chosen, order).float().histc(N, 0, N - 1).cumsum(0).int()
    return put_back(F.grouped_mm(rows[order // 2].bfloat16(), EXPERTS, offs=offsets).float(), order, rows)


APART = {
    "experts, unsorted": lambda x: by_experts(x, lambda out, order, rows: out[order.argsort()]),
    "experts, added up": lambda x: by_experts(
        x, lambda out, order, rows: torch.zeros_like(rows).index_add_(0, order // 2, out), lambda chosen, _: chosen
    ),
    "view": lambda x: x.view(-1, N * N).softmax(1),
    "batch merged inside": lambda x: x.transpose(0, 1).reshape(N * N, N, N).softmax(-1).view(N, N, -1),
    "squeeze": lambda x: x[:, :1, :1].squeeze(),
    "full slice": lambda x: x[: x.shape[0], 1:],
    "permute": lambda x: x.permute(2, 3, 0, 1).cumsum(0).movedim(2, 1).mT,
    "expand": lambda x: x[:, :1].expand(N, N, N, N) * x.sum(1, keepdim=True).expand_as(x),
    "reduce": lambda x: x.mean((1, 3)) + x.amax(-1).var(1) + x.norm(dim=(2, 3)),
    "split": lambda x: torch.stack(x.unbind(2)[::-1], 0).split([1, 3], 2)[1],
    "topk": lambda x: x.gather(1, x.topk(2, 1).indices),
    "index": lambda x: x[:, INDEX] + x.index_select(2, INDEX),
    "matmul": lambda x: TABLE @ x @ x.mT @ TABLE[0],
    "einsum": lambda x: torch.einsum("b...ij,jk,b...kl->i...bl", x, TABLE, x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, TABLE),
    "convolution": lambda x: F.interpolate(F.max_pool2d(F.conv2d(x, KERNEL, padding=1), 2), scale_factor=2.0),
    "norms": lambda x: F.group_norm(F.instance_norm(F.layer_norm(x, (N, N))), 2),
    "pad": lambda x: F.pad(x, (1, 1, 0, 2, 1, 0)).tril(),
    "masked fill in place": lambda x: (x + 1).masked_fill_(TABLE > 0, 0.0),
    "filled while transposed": lambda x: (x + 1).mT.masked_fill_(TABLE > 0, 0.0),
    "whole operand": lambda x: x * torch.arange(N**4).view(N, N, N, N) + torch.zeros_like(x),
    "sample losses": lambda x: F.cross_entropy(x[:, :, 0, 0], INDEX, reduction="none"),
    "repeat": lambda x: x.repeat(2, 1, 3, 1).view(2, N, -1).cumsum(0),
    "repeat in place": lambda x: x.repeat_interleave(2, 0).view(N, -1).softmax(1),
    "grouped heads": lambda x: F.scaled_dot_product_attention(
        x.repeat_interleave(2, 0)[:, 0], x[:, 1], x[:, 2], enable_gqa=True
    ),
    "loop over chunks": lambda x: torch.cat(
        [
            (a * b.unsqueeze(-1)).sum(1)
            for a, b in zip(x.flatten(0, 1).split(5), x.flatten(0, 1)[..., 0].split(5), strict=True)
        ]
    ),
    "joined to nothing": lambda x: (
        torch.cat([x.new_zeros(0, N, N, N), x.sin()]) + torch.cat([torch.tensor([]).half(), x], 1)
    ),
    "empty slice": lambda x: torch.cat([x.sin(), x[..., N:]], -1),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(N, -1, 2)) * 1j),
}
MIXED = {
    "experts, left sorted": lambda x: by_experts(x, lambda out, order, rows: out),
    "experts, sorted twice": lambda x: by_experts(x, lambda out, order, rows: out[order]),
    "select": lambda x: x[0] + x,
    "slice": lambda x: x[1:],
    "strided slice": lambda x: x[::2],
    "index": lambda x: x[INDEX],
    "index_select": lambda x: x.index_select(0, INDEX),
    "gather": lambda x: x.gather(0, x.argsort(1)),
    "gather a corner": lambda x: x.gather(1, x.argsort(1)[:1]),
    "transposed sum": lambda x: x + x.transpose(0, 1),
    "square": lambda x: x[:, :, 0, 0] @ x[:, :, 0, 1],
    "linear of itself": lambda x: (lambda rows: F.linear(rows, rows))(x[:, :, 0, 0]),
    "diagonal": lambda x: torch.einsum("bbij->bij", x),
    "unbatched convolution": lambda x: F.conv2d(x[:, 0], KERNEL),
    "unbatched attention": lambda x: (lambda rows: F.scaled_dot_product_attention(rows, rows, rows))(x[:, 0, 0]),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "triangle": lambda x: x[:, 0, 0].tril(),
    "repeat across": lambda x: x.repeat(2, 1, 1, 1).view(N, -1).softmax(1),
    "regrouped": lambda x: x.view(2, -1).softmax(1),
    "joined to itself": lambda x: torch.cat([x, x]).view(N, -1).softmax(1),
    "flat roll": lambda x: x.roll(1),
    "flat repeat": lambda x: x.repeat_interleave(2),
    "argmax of all": lambda x: x * x.argmax(keepdim=True),
    "chunks that mix": lambda x: torch.cat([each.softmax(0) for each in x.split(2)]),
    "chunks that differ": lambda x: torch.cat([each * at for at, each in enumerate(x.split(2))]),
    "chunks reordered": lambda x: torch.cat([each.sin() for each in x.split(2)[::-1]]),
    "chunks side by side": lambda x: torch.cat([each.sin() for each in x.split(2)], 1),
    "summed by a product": lambda x: F.linear(x[:, :, 0, 0].T, TABLE, TABLE[0]),
    "unknown": lambda x: torch.fft.fft(x, dim=0).real,
}


class Scaled(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.scale, self.body = nn.Parameter(torch.randn(N)), body

    def forward(self, x):
        return self.body(x * self.scale)


def run_divided(body, rows):
    """Whether the last op ran on micro-batches, after checking the result and the gradient."""
    model, x = Scaled(body), torch.randn(N, N, N, N)
    program = capture(model, model.forward, Inputs.of((x,), {}), CPU).program
    batching = find_batching(program)
    target = Target(dict.fromkeys(program.ops, Place(0, HOST)), [CPU], CPU, [StageCost(0, 1.0, 1.0)])
    (got,) = lower(program, target, batching)(Batch(rows=rows), x, *program.tensors.values())
    want = model(x)
    seed = torch.randn_like(want)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(each, model.scale, seed)[0] for each in (got, want)), floor=1e-4)
    return batching.phase(program.ops[-1]) == 1


@pytest.mark.parametrize("name", APART)
def test_an_op_that_keeps_samples_apart_is_divided(name):
    assert run_divided(APART[name], rows=(1, 2, 1))


@pytest.mark.parametrize("name", MIXED)
def test_an_op_that_mixes_samples_runs_whole(name):
    assert not run_divided(MIXED[name], rows=(1, 2, 1))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x[:, :, 0, 0], torch.tensor([-100, -100, 1, 2]), label_smoothing=0.1),
        lambda x: F.cross_entropy(x[:, :, 0], INDEX.expand(N, N), TABLE[0].abs(), ignore_index=3),
        lambda x: F.cross_entropy(x[:, 0, 0], TABLE.softmax(1), TABLE[0].abs()),
        lambda x: F.nll_loss(x[:, 0, 0], INDEX, reduction="sum"),
        lambda x: F.mse_loss(x[:, 0, 0], TABLE),
        lambda x: F.binary_cross_entropy_with_logits(
            x[:, 0, 0], TABLE.sigmoid(), TABLE.abs(), pos_weight=TABLE[0].abs()
        ),
    ],
)
def test_a_loss_is_reduced_over_the_whole_batch(loss):
    assert not run_divided(loss, rows=(3, 1))
