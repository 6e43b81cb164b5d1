"""Gives a model that accelerate's ``device_map`` has offloaded its weights back, on the host or as views of files.

Between accelerate's calls, such a weight is on the meta device, and a hook on its module knows where its values are.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.integrations.huggingface import declared_ties, offloading_hooks, remove_hooks
from fxsplit.integrations.pretrained import members
from fxsplit.weights.dry_run import assign
from fxsplit.weights.origins import FileOrigin, read_header


def take_back_weights(model: nn.Module) -> dict[Tensor, FileOrigin]:
    """Return the origins of the weights that are in safetensors files. Nothing changes unless all can be read."""
    if not (sources := dict(_sources(model))):
        return {}
    tensors, filled = members(model), {}
    # accelerate makes a new parameter for each name at each call, so only their source shows that two were tied.
    first: dict[Hashable, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for name, source in sources.items():
            identity = (source.data_ptr(), source.shape, source.stride()) if isinstance(source, Tensor) else source
            tensors[name] = tensor = first.setdefault(identity, tensors[name])
            if tensor not in filled:
                filled[tensor] = (source.detach() if isinstance(source, Tensor) else source.view()).to(tensor.dtype)
        for tensor, values in filled.items():
            private.swap_contents(tensor, values.requires_grad_(tensor.requires_grad), type(tensor))
    # On disk, each name of a tied weight has a file of its own.
    for target, source_name in declared_ties(model):
        ours, theirs = tensors.get(target), tensors.get(source_name)
        if ours is not None and theirs is not None and torch.equal(ours.cpu(), theirs.cpu()):
            tensors[target] = theirs
    # Otherwise accelerate would put the weights back when its hooks are removed.
    for _, _, hook in offloading_hooks(model):
        hook.offload = False
    assign(model, tensors)
    remove_hooks(model)
    return {tensor: origin for origin, tensor in first.items() if isinstance(origin, FileOrigin)}


def _sources(model: nn.Module) -> Iterator[tuple[str, Tensor | FileOrigin]]:
    """The name of each offloaded tensor, with its values or their place in a safetensors file."""
    header_of = functools.cache(read_header)
    for path, module, hook in offloading_hooks(model):
        table, prefix, recurse = hook.weights_map, "", hook.place_submodules
        while hasattr(table, "prefix"):
            table, prefix = table.dataset, table.prefix + prefix
        tensors = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
        for name, tensor in (each for each in tensors if each[1].is_meta):
            key, name = prefix + name, f"{path}.{name}".lstrip(".")
            if type(tensor) not in (nn.Parameter, Tensor):
                raise FxsplitError(
                    f'{name} is quantized, and offloaded by accelerate. Load the model with device_map="cpu".'
                )
            entry = {} if key in getattr(table, "state_dict", table) else table.index[key]
            file = entry.get("safetensors_file")
            yield name, header_of(file)[entry.get("weight_name", key)] if file else table[key]
