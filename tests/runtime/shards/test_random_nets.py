"""Random nets give the unsplit results when their samples, rows or tokens are divided among unequal devices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit
from fxsplit.planning import groups
from tests.support import assert_close, assert_same_state, loss_of, report, split

C = 4


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def layer(name, rank, *args, **kwargs):
    return getattr(nn, f"{name}{rank}d")(*args, **kwargs)


@st.composite
def windows(draw, rank):
    """A layer that looks along the first spatial dimension in any way, and leaves the others usable."""

    def first(low, high, others):
        return (draw(st.integers(low, high)), *[others] * (rank - 1))

    kernel, stride, dilation = first(1, 5, 1), first(1, 3, 1), first(1, 3, 1)
    half, flag = first(0, kernel[0] // 2, 0), draw(st.booleans())
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    pad = (0, 0) * (rank - 1) + (draw(st.integers(0, 3)), draw(st.integers(0, 3)))
    cut = slice(draw(st.integers(-4, 3)), draw(st.sampled_from([None, -1, 5])))
    makers = [
        lambda: layer("Conv", rank, C, C, kernel, stride, first(0, 6, 0), dilation, groups=1 + flag),
        lambda: layer("Conv", rank, C, C, kernel, padding="same", dilation=dilation),
        lambda: layer("ConvTranspose", rank, C, C, kernel, stride, half, first(0, stride[0] - 1, 0), dilation=dilation),
        lambda: layer("MaxPool", rank, kernel, stride, half, dilation, ceil_mode=flag),
        lambda: layer("AvgPool", rank, kernel, stride, half, ceil_mode=flag, count_include_pad=draw(st.booleans())),
        lambda: nn.Upsample(scale_factor=draw(st.sampled_from([1, 2, 3, 1.5])), mode=linear if flag else "nearest"),
        lambda: nn.Upsample(scale_factor=2, mode="bicubic" if rank == 2 else linear, align_corners=flag),
        lambda: layer(draw(st.sampled_from(["ReflectionPad", "ReplicationPad", "ZeroPad", "CircularPad"])), rank, pad),
        lambda: layer("BatchNorm", rank, C, affine=flag, track_running_stats=draw(st.booleans())),
        lambda: layer("InstanceNorm", rank, C, affine=flag, track_running_stats=draw(st.booleans())),
        lambda: nn.GroupNorm(2, C, affine=flag),
        lambda: Residual(layer("Conv", rank, C, C, 3, padding=1), nn.Tanh()),
        lambda: Lambda(lambda x: x[:, :, cut]),
        lambda: Lambda(lambda x: torch.cat(x.chunk(3, 2)[::-1], 2)),
        lambda: Lambda(lambda x: x * x.mean(2, keepdim=True).sigmoid() - x.sum() / x.numel()),
        lambda: Lambda(lambda x: x * layer("AdaptiveAvgPool", rank, 1)(x)),
        lambda: Lambda(lambda x: ((flat := x.flatten(2)).mT @ flat).softmax(-1).matmul(flat.mT).mT.reshape(x.shape)),
    ]
    return draw(st.sampled_from(makers))()


@st.composite
def nets(draw):
    rank = draw(st.integers(1, 3))
    x = torch.randn(draw(st.sampled_from([1, 1, 2, 5])), 2, draw(st.integers(3, 23)), *[2] * (rank - 1)).double()
    model = nn.Sequential(layer("Conv", rank, 2, C, 1)).double()
    for each in draw(st.lists(windows(rank), min_size=2, max_size=6)):
        try:
            if 1 < len((result := each.double()(model(x))).flatten(2)[0, 0]) < 400 and result.isfinite().all():
                model.append(each)
        except (RuntimeError, ValueError):
            continue
    return model, x


@settings(max_examples=40)
@given(nets(), st.lists(st.integers(1, 9), min_size=2, max_size=5), st.sampled_from(["samples", "rows"]))
def test_a_random_net_gives_the_same_results(net, shares, axis):
    (model, x), axis = net, axis if len(net[1]) > 1 else "rows"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups.Grouping, "_axes", [axis])
        patch.setattr(groups.Grouping, "_shares", lambda *_: tuple(shares))
        model, reference = split(model, [f"sim:{index}" for index in range(len(shares))], shard=True)
        ours, theirs = x.to("sim:0").requires_grad_(), x.requires_grad_()
        got, want = model(ours), reference(theirs)
    assert report(model)["sharded"] == axis
    assert_close(got, want, tolerance=1e-9, floor=1e-9)
    loss_of(got).backward(), loss_of(want).backward()
    assert_close(ours.grad, theirs.grad, "the input's gradient", tolerance=1e-7, floor=1e-9)
    assert_same_state(model, reference)
    fxsplit.restore(model, "cpu")
