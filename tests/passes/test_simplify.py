from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit
from tests.support import TWO, assert_close, assert_same_step, report, split


class Around(nn.Module):
    """``function`` between two layers, with the cut after it."""

    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        hidden, *others = self.function(self.first(x))
        return self.last(hidden), *others


def ops_of(model):
    return Counter(
        str(node.target).split(".")[1] for node in fxsplit.graph_module(model).graph.nodes if "aten" in str(node.target)
    )


def run(function, dtype=torch.float32, count=2):
    model, reference = split(Around(function).to(dtype), split_at=["last"], microbatches=count)
    for rows in (4, 6):
        assert_same_step(model, reference, torch.randn(rows, 3, 8, dtype=dtype))
        assert report(model)["mode"] == "graph"
    return model


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def test_ops_that_do_nothing_are_left_out():
    model = run(lambda x: [(x.view(x.shape).expand(-1, -1, -1).tanh() * 1.0).reshape(x.shape) + 1])
    assert ops_of(model) == {"linear": 2, "tanh": 1, "add": 1}


def test_equal_views_and_casts_are_made_once():
    model = run(lambda x: [(x.double().sin() + x.double().cos()).float() + x[:, :1] * x[:, :1]])
    assert (ops_of(model)["to"], ops_of(model)["slice"]) == (2, 1)


def test_a_norm_that_is_written_out_is_one_op():
    assert ops_of(run(lambda x: [rms(x)])) == {"linear": 2, "rms_norm": 1}


def test_a_norm_in_half_precision_takes_in_its_casts():
    model, reference = split(Around(lambda x: [rms(x.float()).to(x.dtype)]).bfloat16(), split_at=["last"])
    x = torch.randn(4, 3, 8, dtype=torch.bfloat16)
    assert torch.equal(model(x)[0], reference(x)[0])
    assert ops_of(model) == {"linear": 2, "rms_norm": 1}


def with_statistic(x):
    mean = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(mean + 1e-6), mean


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [rms(x, dim=1)],
        lambda x: [x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6)],
        lambda x: [x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)],
        lambda x: [x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=3))],
        with_statistic,
    ],
)
def test_what_only_looks_like_a_norm_stays(function):
    assert "rms_norm" not in ops_of(run(function))


def test_a_copy_that_is_written_or_returned_stays_a_copy():
    def function(x):
        hidden = x.tanh()
        written = hidden * 1
        written[:, :1] = 0
        return hidden + written, hidden, hidden * 1, hidden.double(), hidden.double()

    _, *results = run(function, count=1)(torch.randn(4, 3, 8, device=TWO[0]))
    assert len({each.data_ptr() for each in results}) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(1, keepdim=True).values + x.max(x.sin()) + x.max(),
        lambda x: x.pow(torch.tensor(2)) + 2**x + x.clamp(x.new_zeros(()), x.new_ones(1)),
        lambda x: x.div(0.3, rounding_mode="floor") + x.std(-1, keepdim=True, correction=0),
        lambda x: F.pad(x, (1, -1), value=2.0) + x.roll(1, -1) + torch.cat(x.split([3, 5], -1)[::-1], -1),
        lambda x: torch.where(x > 0, x, 0.5) + x[..., torch.arange(8, device=x.device).flip(0)],
        lambda x: F.interpolate(x, scale_factor=2.0, mode="linear")[..., ::2] + F.log_softmax(x, -1),
    ],
)
def test_overloads_that_share_a_name_keep_their_meaning(function):
    model, reference = split(Around(lambda x: [function(x)]), split_at=["last"])
    x = torch.randn(4, 3, 8)
    assert_close(model(x)[0], reference(x)[0], tolerance=1e-6)
    assert report(model)["mode"] == "graph"


def filled(x, second=slice(3, None), between=lambda whole, first: None):
    whole, first = torch.empty_like(x), x[..., :3].sin()
    whole[..., :3].copy_(first)
    seen = between(whole, first)
    whole[..., second].copy_(x[..., second].cos())
    return [whole if seen is None else whole + seen.sum()]


def test_a_tensor_that_is_filled_slice_by_slice_is_a_concatenation():
    assert (ops_of(model := run(filled))["cat"], ops_of(model)["copy_"]) == (1, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"second": slice(2, None)},
        {"between": lambda whole, first: (first[..., :1].add_(1), first)[1]},
        {"between": lambda whole, first: whole[..., :3] * 2},
        {"between": lambda whole, first: whole[..., :1].add_(1) * 0},
    ],
)
def test_a_tensor_that_is_filled_in_other_ways_stays(changes):
    assert ops_of(run(lambda x: filled(x, **changes), count=1))["copy_"] == 2


@pytest.mark.parametrize(("dim", "left"), [(-1, 0), (1, 1)])
def test_softmax_needs_no_shift_along_its_own_dimension(dim, left):
    assert ops_of(run(lambda x: [(x - x.max(dim, keepdim=True).values).softmax(-1)]))["sub"] == left
