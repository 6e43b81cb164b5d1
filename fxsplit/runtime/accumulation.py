"""How a pipeline's gradients reach the parameters' ``.grad``, while their hooks still see ordinary autograd."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
    if gradient is None or gradient.requires_grad or gradient.is_sparse:
        return None
    if private.is_view(gradient) or (type(gradient) is torch.Tensor and private.tensors_on_storage(gradient) > 1):
        return None
    # In half precision, a large sum would round away much of each micro-batch's small part.
    if gradient.element_size() < 4 or not private.only_accumulates(parameter):
        return None
    original, gradient = weakref.ref(gradient), gradient.detach()
    parameter.grad = None
    parameter.grad = original()
    return gradient if parameter.grad is None else None


def skip_hooks_without_gradient(parameter: torch.Tensor) -> None:
    """Autograd is about to visit ``parameter``, perhaps with no gradient. Unsplit, its hooks would then not run."""
    (before, after), put_aside = private.gradient_hook_tables(parameter), {}
    for key, hook in before.items():
        before[key] = hook if getattr(hook, "func", None) is _unless_none else functools.partial(_unless_none, hook)

    def take_off(gradients: Sequence[torch.Tensor | None]) -> None:
        put_aside.update({key: after.pop(key) for key in list(after) if gradients[0] is None})

    node = torch.autograd.graph.get_gradient_edge(parameter).node
    node.register_prehook(take_off)
    node.register_hook(lambda *_: after.update({key: put_aside.pop(key) for key in list(put_aside)}))


def _unless_none(hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def shielded(inputs: Sequence[torch.Tensor], device: torch.device) -> Sequence[torch.Tensor]:
    """The inputs for a node on ``device``. Some versions of torch warn if another device's parameter is among them."""
    if not private.WARNS_OF_OTHER_DEVICES_STREAMS:
        return inputs
    # A node in between would round the gradient to the parameter's own dtype.
    leaves = dict.fromkeys(each for each in inputs if each.is_leaf and each.grad_dtype == each.dtype)
    aliases: dict[torch.Tensor, torch.Tensor] = {}
    for other in {leaf.device for leaf in leaves if not leaf.is_cpu} - {device}:
        own = [leaf for leaf in leaves if leaf.device == other]
        aliases.update(zip(own, _OnOwnStream.apply(*own), strict=True))
    return [aliases.get(each, each) for each in inputs]


class _OnOwnStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return gradients
