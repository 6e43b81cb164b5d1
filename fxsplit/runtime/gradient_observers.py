"""Finds out, during a backward pass, whether the user will look at the gradient of a result."""

from __future__ import annotations

import weakref
from collections.abc import Collection

import torch

from fxsplit._compat import torch_private as private


class GradientObserver:
    """Notices hooks, ``retain_grad`` and ``inputs=`` on a tensor. It keeps neither the tensor nor its node alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        assert tensor.grad_fn is not None
        self._tensor, self._hooks = weakref.ref(tensor), private.hook_table(tensor)
        tensor.grad_fn.metadata[GradientObserver] = self  # type: ignore[index]

    @property
    def is_hooked(self) -> bool:
        return bool(self._hooks) or ((tensor := self._tensor()) is not None and tensor.retains_grad)


def observed(observers: Collection[GradientObserver]) -> list[GradientObserver]:
    """Those whose tensor needs its whole gradient in the running backward pass."""
    requested = {
        node.metadata.get(GradientObserver) for node in (private.requested_nodes() if observers else ()) if node
    }
    return [each for each in observers if each in requested or each.is_hooked]
