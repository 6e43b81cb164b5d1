"""Lets a pipeline add to the parameters' existing ``.grad``, while their hooks still see ordinary autograd."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping

import torch

from fxsplit._compat import torch_private as private
from fxsplit.runtime.shared import SharedInputs


@contextlib.contextmanager
def accumulating_in_place(shared: SharedInputs, parameters: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Move each parameter's ``.grad`` to its stand-in. The caller returns the sum through autograd.

    Otherwise gradient accumulation would hold a second copy of every gradient until the step ends.
    """
    borrowed = {}
    for value, parameter in parameters.items():
        if value in shared and (gradient := _take_gradient(parameter)) is not None:
            shared.stand_in(value).grad, borrowed[value] = gradient, parameter
    try:
        yield
    except BaseException:
        for value, parameter in borrowed.items():
            parameter.grad = shared.stand_in(value).grad
        raise


def _take_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Remove and return ``.grad``, unless anyone could tell, such as the owner of a flat buffer of gradients."""
    gradient = parameter.grad
    if gradient is None or gradient.requires_grad or gradient.is_sparse or private.is_view(gradient):
        return None
    if not private.only_accumulates(parameter):
        return None
    original, gradient = weakref.ref(gradient), gradient.detach()
    parameter.grad = None
    parameter.grad = original()
    return gradient if parameter.grad is None else None
