"""A layer whose forward and backward are Triton kernels, which take their operands' addresses as Liger's do."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def _scale_rows(rows, weight, out, width: tl.constexpr):
    columns = tl.arange(0, width)
    at = tl.program_id(0) * width + columns
    tl.store(out + at, tl.load(rows + at) * tl.load(weight + columns))


def scale_rows(rows, weight):
    out = torch.empty(rows.shape, device=rows.device)
    _scale_rows[(len(rows),)](rows.contiguous(), weight.contiguous(), out, rows.shape[1])
    return out


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return scale_rows(rows, weight)

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return scale_rows(gradient, weight), (gradient * rows).sum(0, keepdim=True)


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.uses_triton = nn.Parameter(torch.randn(1, width)), True

    def forward(self, x):
        return _Scale.apply(x, self.weight) if self.uses_triton else x * self.weight
