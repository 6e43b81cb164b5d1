"""The gradients of the weights of linear layers and embeddings, computed apart from autograd.

Autograd would make a new matrix for each micro-batch, and then add it to ``.grad``. Here a linear layer's products go
straight into ``.grad``, and an embedding makes one matrix for several micro-batches. No other stage needs these, so
they can be put off until the input's gradient has been sent (Qi et al. 2024, "Zero Bubble Pipeline Parallelism").
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from fxsplit._compat.torch_private import aten_linear

#: The attribute in which a watched weight holds its ``PendingGradients``.
_PENDING = "_fxsplit_pending"
#: An embedding's rows of gradients are added to ``.grad`` once they take this share of the table's bytes.
_ROWS_SHARE = 0.25


class PendingGradients:
    """One device's weight gradients whose factors backward has computed, but that are not yet in ``.grad``.

    Attributes:
        is_putting_off: Whether products wait for ``multiply``. Otherwise each is computed at once.
    """

    def __init__(self) -> None:
        self.is_putting_off = False
        self._products: list[tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]] = []
        self._ones: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        self._rows: dict[tuple[torch.Tensor, int], list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def watch(self, weight: torch.Tensor) -> None:
        """Take over the gradient of ``weight``, which is a stand-in for one call."""
        setattr(weight, _PENDING, self)

    def add_product(
        self, weight: torch.Tensor, bias: torch.Tensor | None, input: torch.Tensor, rows: torch.Tensor
    ) -> None:
        """``rows`` is the gradient of a linear layer's result, as a matrix."""
        self._products.append((weight, bias, input, rows))
        if not self.is_putting_off:
            self.multiply()

    def add_rows(self, weight: torch.Tensor, padding_index: int, indices: torch.Tensor, rows: torch.Tensor) -> None:
        collected = self._rows[weight, padding_index]
        collected.append((indices, rows))
        if sum(each.nbytes for _, each in collected) > _ROWS_SHARE * weight.nbytes:
            self._scatter(weight, padding_index)

    def multiply(self) -> None:
        while self._products:
            weight, bias, input, rows = self._products.pop()
            columns, (count, dtype) = rows.t(), (rows.shape[0], rows.dtype)
            input = input.reshape(count, weight.shape[1])
            if (total := weight.grad) is None or total.dtype != dtype:
                add_to_grad(weight, torch.mm(columns, input))
            else:
                torch.addmm(total, columns, input, out=total)
            if bias is None:
                continue
            if (total := bias.grad) is None or total.dtype != dtype:
                add_to_grad(bias, rows.sum(0))
            else:
                # A product with ones sums the rows and adds them in one kernel.
                if (count, dtype) not in self._ones:
                    self._ones[count, dtype] = rows.new_ones(count)
                total.addmv_(columns, self._ones[count, dtype])

    def scatter(self) -> None:
        for key in list(self._rows):
            self._scatter(*key)

    def discard(self) -> None:
        self._products.clear()
        self._ones.clear()
        self._rows.clear()

    def _scatter(self, weight: torch.Tensor, padding_index: int) -> None:
        parts = zip(*self._rows.pop((weight, padding_index)), strict=True)
        indices, rows = (torch.cat(each) if len(each) > 1 else each[0] for each in parts)
        gradient = torch.ops.aten.embedding_dense_backward(rows, indices, len(weight), padding_index, False)
        add_to_grad(weight, gradient)


def add_to_grad(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    """``gradient`` is a new tensor, which may become ``weight.grad`` itself."""
    weight.grad = gradient.to(weight.grad_dtype or weight.dtype) if weight.grad is None else weight.grad.add_(gradient)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """ATen's op, for a weight that may be watched."""
    pending = getattr(weight, _PENDING, None)
    return aten_linear(input, weight, bias) if pending is None else _Linear.apply(input, weight, bias, pending)


def embedding(weight: torch.Tensor, indices: torch.Tensor, padding_index: int = -1) -> torch.Tensor:
    """ATen's op, for a weight that may be watched."""
    if (pending := getattr(weight, _PENDING, None)) is None:
        return torch.embedding(weight, indices, padding_index)
    return _Embedding.apply(weight, indices, padding_index, pending)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, pending: PendingGradients
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight)
        ctx.watched = pending, weight, bias if hasattr(bias, _PENDING) else None
        return aten_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (input, weight), (for_input, _, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        (pending, leaf, bias), rows = ctx.watched, gradient.reshape(-1, weight.shape[0])
        pending.add_product(leaf, bias, input, rows)
        of_input = torch.matmul(gradient, weight) if for_input else None
        return of_input, None, rows.sum(0) if for_bias and bias is None else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, indices: torch.Tensor, padding_index: int, pending: PendingGradients
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding_index, ctx.pending = weight, padding_index, pending
        return torch.embedding(weight, indices, padding_index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            rows = gradient.reshape(-1, ctx.weight.shape[1])
            ctx.pending.add_rows(ctx.weight, ctx.padding_index, ctx.saved_tensors[0].flatten(), rows)
        return None, None, None, None
