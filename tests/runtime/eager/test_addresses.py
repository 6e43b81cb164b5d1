"""Kernels that torch does not see, which read and write through ``data_ptr()``. Simulated memory is the host's."""

import ctypes

import pytest
import torch
from torch import nn

import fxsplit
from tests.residency.test_moving import EITHER_WAY, SPLIT, STREAMED, assert_same, batch, train
from tests.runtime.streaming.conftest import streaming_everything  # noqa: F401
from tests.support import TWO, assert_close

pytestmark = [pytest.mark.usefixtures("streaming_everything"), pytest.mark.filterwarnings("ignore:.*eagerly")]


def multiply(result, left, right):
    """``result[:] = left * right``, where ``right`` is one row."""
    assert result.device == left.device == right.device
    addresses = [each.data_ptr() for each in (result, left, right)]
    # Were an address's memory free, these would get it.
    _ = [torch.zeros_like(right) for _ in range(4)]
    out, a, b = (ctypes.cast(each, ctypes.POINTER(ctypes.c_float)) for each in addresses)
    for at in range(result.numel()):
        out[at] = a[at] * b[at % right.numel()]
    return result


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight := weight.contiguous())
        return multiply(torch.empty_like(x), x, weight)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        return multiply(torch.empty_like(x), gradient, weight), (gradient * x).sum(0, keepdim=True)


class Scaling(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.weight, self.kernel = nn.Parameter(torch.randn(1, 8)), kernel

    def forward(self, x):
        return self.kernel(x, self.weight)


@EITHER_WAY
def test_a_custom_function(options):
    def program(place):
        return train(place(nn.Sequential(*(Scaling(lambda *args: Scale.apply(*args)) for _ in range(3)))))

    assert_same(program, options)


def test_a_saved_reference_to_apply_never_gives_a_kernel_two_devices():
    class Unchecked(Scale):
        @staticmethod
        def forward(ctx, x, weight):
            return x * (x.data_ptr() != weight.data_ptr())

    model = fxsplit.compile(nn.Sequential(*(Scaling(Unchecked.apply) for _ in range(3))), **SPLIT)
    with pytest.raises(fxsplit.FxsplitError, match="Unchecked takes the addresses of tensors on sim:0 and sim:1"):
        model(batch().requires_grad_())


@EITHER_WAY
@torch.no_grad()
def test_a_kernel_that_writes_to_its_weight(options):
    def program(place):
        model = place(nn.Sequential(*(Scaling(lambda x, w: x * multiply(w, w, x[:1])) for _ in range(3))))
        return model(batch()), model(batch()), list(model.parameters())

    assert_same(program, options)


class Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total += gradient.sum(0)
        return gradient, None


def test_backward_writes_to_an_argument_that_came_from_another_device():
    def program(place):
        total = torch.zeros(8, device="sim:0")
        train(place(nn.Sequential(*(Scaling(lambda x, weight: Tally.apply(x * weight, total)) for _ in range(3)))))
        return total

    assert_same(program, SPLIT)


class InPlace(nn.Sequential):
    def forward(self, x):
        for layer in self:
            layer(x)
        return x


@EITHER_WAY
@torch.no_grad()
def test_a_layer_whose_kernel_writes_to_its_input(options):
    def program(place):
        model = place(InPlace(*(Scaling(lambda x, weight: multiply(x, x, weight)) for _ in range(3))))
        return model(batch()), model(batch())

    assert_same(program, options)


def test_an_addressed_weight_leaves_the_device_with_its_layer():
    model = fxsplit.compile(nn.Sequential(*(Scaling(lambda *args: Scale.apply(*args)) for _ in range(3))), **STREAMED)
    held = []
    for layer in model:
        layer.register_forward_hook(lambda *_: held.append(sum(map(len, loader().held.values()))))
    model(batch())
    assert held == [0, 0, 0]


def loader():
    return torch.overrides._get_current_function_mode().loader


class Tempered(nn.Sequential):
    def forward(self, x):
        h = super().forward(x)
        self.penalty = h.square().mean()
        return h / self.temperature


def test_a_scalar_that_was_on_the_model_before_the_call_stays_the_same_tensor():
    model = Tempered(nn.Linear(8, 8), nn.Linear(8, 8))
    temperature = model.temperature = torch.tensor(2.0, requires_grad=True)
    fxsplit.compile(model, devices=TWO, split_at=[1], mode="eager")
    result = model(batch())
    assert model.temperature is temperature
    assert_close(model.penalty + result.sum(), (2 * result).square().mean() + result.sum())
