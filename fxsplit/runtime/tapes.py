"""Autograd in pieces, so that backward follows a schedule instead of autograd's own order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

Gradients = Sequence[torch.Tensor | None]


def anchor() -> torch.Tensor:
    """An extra input for an autograd function, which makes its results differentiable even if no real input is."""
    return torch.empty(0, device="cpu", requires_grad=True)


def add_gradient(totals: dict[Any, torch.Tensor], key: Any, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        totals[key] = totals[key] + gradient if key in totals else gradient


@contextlib.contextmanager
def intercepting(edges: Sequence[Any]) -> Iterator[list[torch.Tensor | None]]:
    """Stop the gradients that arrive at some ``GradientEdge``s. They are put into the yielded list instead."""
    caught: list[torch.Tensor | None] = [None] * len(edges)

    def catch(index: int, gradients: Gradients) -> Gradients:
        position = edges[index].output_nr
        caught[index] = gradients[position]
        return (*gradients[:position], None, *gradients[position + 1 :])

    with contextlib.ExitStack() as hooks:
        for index, edge in enumerate(edges):
            hooks.enter_context(edge.node.register_prehook(functools.partial(catch, index)))
        yield caught


class Tape:
    """The autograd graph of one run of a stage. It keeps only what the ops saved, not the inputs or the outputs.

    Attributes:
        gradients: After ``backward``, the gradient of each input that came through ``watch``, by its key.
        outputs: Where the gradient of each output enters the graph; None if it has none.
    """

    def __init__(self) -> None:
        self.gradients: dict[int, torch.Tensor | None] = {}
        self.outputs: list[GradientEdge | None] = []

    def watch(self, tensor: torch.Tensor, key: int, anchor: torch.Tensor) -> torch.Tensor:
        """``tensor`` as an input of the graph. Unlike a leaf, it can be freed early, and its gradient is not copied."""
        return _Watch.apply(anchor, tensor, self.gradients, key)

    def end(self, outputs: Sequence[torch.Tensor]) -> list[bool]:
        """Note where gradients will enter the graph. Return whether each of ``outputs`` takes one."""
        self.outputs = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
        return [edge is not None for edge in self.outputs]

    def backward(self, gradients: Gradients, *, retain_graph: bool) -> None:
        pairs = zip(self.outputs, gradients, strict=True)
        if roots := [(edge, gradient) for edge, gradient in pairs if edge is not None and gradient is not None]:
            edges, given = zip(*roots, strict=True)
            # A tape is on one device, so handing it to that device's autograd thread would only cost time.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(edges, given, retain_graph=retain_graph)


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor, gradients: dict[int, Any], key: int) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.key = gradients, key
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients[ctx.key] = gradient
        return None, None, None, None


class Blank(NamedTuple):
    """A result that has not been computed yet."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = True


def deferred(
    results: Sequence[Blank], step: Callable[[Gradients], Gradients], *inputs: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Zeros in place of ``results``. Their backward calls ``step`` with their gradients, for those of ``inputs``.

    A loss that is linear in the results has the same gradients at zero as at their true values. So ``step`` knows
    them before its first forward, and can start each micro-batch's backward as soon as its forward has ended.
    """
    return _Deferred.apply(results, step, anchor(), *inputs)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Sequence[Blank], step: Callable[[Gradients], Gradients], *_: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.step = step
        zeros = [torch.zeros((), dtype=each.dtype, device=each.device).expand(each.shape) for each in results]
        pairs = zip(zeros, results, strict=True)
        ctx.mark_non_differentiable(*(zero for zero, each in pairs if not each.requires_grad))
        return tuple(zeros)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.step(gradients)
