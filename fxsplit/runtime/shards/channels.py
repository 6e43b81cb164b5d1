"""The joint ops: those that compute or draw one value for each channel, which all the devices' parts then use.

Each takes the device that merges those values, and then the arguments of the ATen op of its name.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.devices.torch_copies import transfer
from fxsplit.runtime.shards.parts import Parts

Optional = Tensor | None


def batch_norm(
    home: torch.device,
    input: Parts,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Parts:
    parts, running = input.present, (running_mean, running_var)
    return input.replaced(_normalized(home, parts, weight, bias, eps, 1, running, momentum))


def instance_norm(
    home: torch.device,
    input: Parts,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Parts:
    return _by_sample(home, input, weight, bias, eps, 1, (running_mean, running_var), momentum)


def group_norm(
    home: torch.device, input: Parts, groups: int, weight: Optional, bias: Optional, eps: float, cudnn_enabled: bool
) -> Parts:
    return _by_sample(home, input, weight, bias, eps, input.present[0].shape[1] // groups)


def feature_dropout(home: torch.device, input: Parts, p: float, train: bool) -> Parts:
    like = input.present[0]
    mask = torch.feature_dropout(like.new_ones([*like.shape[:2], *[1] * (like.dim() - 2)], device=home), p, train)
    return input.replaced([part * transfer(mask, part.device) for part in input.present])


def _by_sample(home: torch.device, input: Parts, weight: Optional, bias: Optional, *settings: Any) -> Parts:
    """Samples have statistics of their own once their channels lie side by side, as those of one sample."""
    parts, (samples, channels, *_) = input.present, input.present[0].shape
    weight, bias = (None if each is None else each.repeat(samples) for each in (weight, bias))
    results = _normalized(home, [part.reshape(1, samples * channels, -1) for part in parts], weight, bias, *settings)
    return input.replaced([result.view(part.shape) for result, part in zip(results, parts, strict=True)])


def _normalized(
    home: torch.device,
    parts: Sequence[Tensor],
    weight: Optional,
    bias: Optional,
    eps: float,
    width: int,
    running: Sequence[Optional] = (),
    momentum: float = 0.0,
) -> Sequence[Tensor]:
    """Batch norm in training mode, in which each run of ``width`` channels has common statistics.

    If there are fewer ``running`` averages than channels, several share each.
    """
    counts = tuple(part.numel() // part.shape[1] for part in parts)
    with torch.no_grad():
        means, variances = torch.stack([transfer(_moments(part, eps), home) for part in parts], 1)
        # Sums of squares would lose the variance of values that lie far from zero.
        fractions = _fractions(counts, means.dtype, home)
        mean = _pooled((means * fractions).sum(0), width)
        offsets = means - mean
        variance = _pooled((torch.addcmul(variances, offsets, offsets) * fractions).sum(0), width)
        for average, value, factor in zip(running, (mean, variance), (1, sum(counts) / (sum(counts) - 1 or 1))):  # noqa: B905
            if average is not None:
                value = value if len(value) == len(average) else value.view(-1, len(average)).mean(0)
                # Like torch's own kernels, this leaves the buffer's version as it is.
                average.data.mul_(1 - momentum).add_(value, alpha=momentum * factor)
    weight = torch.ones_like(mean) if weight is None else transfer(weight, home)
    bias = torch.zeros_like(mean) if bias is None else transfer(bias, home)
    return _Normalize.apply((mean, variance), (eps, width), weight, bias, *parts)


def _pooled(values: Tensor, width: int) -> Tensor:
    """In place of each channel's value, the mean of its run of ``width`` channels."""
    return values if width == 1 else values.unflatten(-1, (-1, width)).mean(-1).repeat_interleave(width, -1)


def _moments(part: Tensor, eps: float) -> Tensor:
    """Each channel's mean and variance, in single precision at least."""
    if part.element_size() >= 4:
        return torch.stack(torch.var_mean(part, [0, *range(2, part.dim())], correction=0)[::-1])
    ones = part.new_ones(part.shape[1], dtype=torch.float32)
    _, mean, inverse = torch.native_batch_norm(part, ones, None, None, None, True, 0.0, eps)
    return torch.stack([mean, inverse.pow(-2) - eps])


@functools.lru_cache(maxsize=256)
def _fractions(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([[count / sum(counts)] for count in counts], dtype=dtype, device="cpu").to(device)


class _Normalize(torch.autograd.Function):
    """Applies the statistics of all parts to each. Its backward accounts for their having come from the parts.

    The devices must wait for each other here anyway, so the copies go on their own streams, which is quickest.
    """

    @staticmethod
    def forward(
        ctx: Any, moments: Sequence[Tensor], norm: tuple[float, int], weight: Tensor, bias: Tensor, *parts: Tensor
    ) -> Any:
        ctx.eps, ctx.width = norm
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, *parts)
        packed = torch.stack([weight, bias, *moments])
        settings = [transfer(packed, part.device).unbind() for part in parts]
        results = [
            torch.native_batch_norm(x, scale, shift, mean, variance, False, 0.0, ctx.eps)
            for x, (scale, shift, mean, variance) in zip(parts, settings, strict=True)
        ]
        ctx.variance, ctx.settings, ctx.extras = moments[1], settings, [each[1:] for each in results]
        return tuple(each[0] for each in results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if all(each is None for each in given):
            return (None,) * (4 + len(given))
        weight, *parts = ctx.saved_tensors
        gradients = [torch.zeros_like(x) if each is None else each for each, x in zip(given, parts, strict=True)]
        if torch.is_grad_enabled() or any(map(private.is_vmapped, gradients)):
            return None, None, *_differentiably(weight, parts, gradients, ctx.eps, ctx.width)
        terms, rows = [], list(zip(gradients, parts, ctx.settings, ctx.extras, strict=True))
        for gradient, x, (scale, _, mean, variance), extras in rows:
            arguments = gradient, x, scale, mean, variance, *extras, False, ctx.eps, [False, True, True]
            terms.append(torch.stack(torch.ops.aten.native_batch_norm_backward(*arguments)[1:]))
        sums = torch.stack([transfer(each, weight.device) for each in terms]).sum(0)
        if not any(ctx.needs_input_grad[4:]):
            return None, None, *sums, *[None] * len(parts)
        slope, count = weight * (ctx.variance + ctx.eps).rsqrt(), sum(x.numel() // x.shape[1] for x in parts)
        packed, results = torch.cat([_pooled(sums * (slope / -count), ctx.width), slope[None]]), []
        factors = [transfer(packed, x.device).unbind() for x in parts]
        for (gradient, x, (_, _, mean, variance), _), (scale, shift, slope) in zip(rows, factors, strict=True):
            through_statistics = torch.native_batch_norm(x, scale, shift, mean, variance, False, 0.0, ctx.eps)[0]
            results.append(through_statistics.addcmul_(gradient, slope.view(-1, *[1] * (x.dim() - 2))))
        return None, None, *sums, *results


def _differentiably(
    weight: Tensor, parts: Sequence[Tensor], gradients: Sequence[Tensor], eps: float, width: int
) -> list[Optional]:
    """The gradients of the weight, the bias and the parts, from torch's own norm of the whole on one device."""

    def whole(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([transfer(x, weight.device).transpose(0, 1).reshape(1, x.shape[1], -1) for x in tensors], 2)

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each if each.requires_grad else each.detach().requires_grad_() for each in (weight, *parts)]
        inputs = [each.view_as(each) for each in inputs]
        inputs.insert(1, torch.zeros_like(weight, requires_grad=True))
        result = torch.group_norm(whole(inputs[2:]), len(weight) // width, inputs[0], inputs[1], eps)
    return list(torch.autograd.grad(result, inputs, whole(gradients), create_graph=create_graph))
