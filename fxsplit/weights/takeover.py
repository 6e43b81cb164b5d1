"""Gives a model that another library has offloaded its weights back, on the host or as views of their files."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.weights.dry_run import assign
from fxsplit.weights.origins import FileOrigin


def take_back_weights(model: nn.Module) -> dict[Tensor, FileOrigin]:
    """Return the origins of the weights that are in safetensors files. Nothing changes unless all can be read."""
    origins: dict[Tensor, FileOrigin] = {}
    found: dict[Hashable, tuple[Tensor, Tensor]] = {}
    offloaded = list(integrations.offloaded_tensors(model))
    with torch.inference_mode(False), torch.no_grad():
        for module, name, identity, read, file in offloaded:
            if identity not in found:
                tensor = getattr(module, name)
                if file is not None:
                    origins[tensor] = FileOrigin.of(file, tensor.dtype, read)
                found[identity] = tensor, read().detach() if file is None else origins[tensor].view()
        for tensor, values in found.values():
            if tensor.is_meta:
                private.swap_contents(tensor, values.requires_grad_(tensor.requires_grad), type(tensor))
    # accelerate makes a new parameter for each name at each call, so ties are lost.
    for module, name, identity, _, _ in offloaded:
        setattr(module, name, found[identity][0])
    if offloaded:
        integrations.stop_offloading(model)
        integrations.remove_hooks(model)
        _tie_again(model)
    return origins


def _tie_again(model: nn.Module) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for target, source in integrations.declared_ties(model):
        ours, theirs = parameters.get(target), parameters.get(source)
        if ours is not None and theirs is not None and torch.equal(ours.cpu(), theirs.cpu()):
            assign(model, target, theirs)
