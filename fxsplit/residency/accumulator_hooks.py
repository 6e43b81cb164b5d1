"""Keeps the hooks on a parameter's ``AccumulateGrad`` node, which torch replaces when the parameter changes device.

Optimizers that step during backward put theirs there, and weights move only at the first call, after they have.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

_REGISTRARS = ("register_prehook", "register_hook")


@contextlib.contextmanager
def accumulator_hooks_kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    trained = (each for each in tensors if type(each) is nn.Parameter and each.requires_grad)
    nodes = ((each, _accumulator(each)) for each in trained if not each.is_inference())
    hooked = {each: node for each, node in nodes if any(_hooks(node, name) for name in _REGISTRARS)}
    yield
    for parameter, old in hooked.items():
        if (new := _accumulator(parameter)) is not old:
            # A node lives only while it is held, and the hooks' owner holds the old one.
            old.metadata[__name__] = new
            for name in _REGISTRARS:
                getattr(new, name)(_forwarding(_hooks(old, name)))


def _accumulator(parameter: torch.Tensor) -> Any:
    return get_gradient_edge(parameter).node


def _hooks(node: Any, registrar: str) -> dict[int, Callable[..., Any]]:
    """The node's own table, so that the handles of its hooks still remove them."""
    with getattr(node, registrar)(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def _forwarding(hooks: dict[int, Callable[..., Any]]) -> Callable[..., Any]:
    def run_all(gradients: Any, *others: Any) -> Any:
        for hook in list(hooks.values()):
            gradients = hook(gradients, *others) or gradients
        return gradients

    return run_all
