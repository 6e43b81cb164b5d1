"""Takes over the weights that accelerate's ``device_map`` has offloaded to the CPU or to disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsplit.errors import FxsplitError
from fxsplit.integrations.safetensors_files import read_view


class Offloaded(NamedTuple):
    """A tensor that is on the meta device between accelerate's calls.

    Attributes:
        identity: Equal for the names of one tied weight.
        file: The safetensors file of which ``read`` returns a view, if it does.
    """

    module: nn.Module
    name: str
    identity: Hashable
    read: Callable[[], torch.Tensor]
    file: str | None


def check_not_offloaded(model: nn.Module) -> None:
    for path, _, _ in _offloading_hooks(model):
        raise FxsplitError(
            f"{path or 'The model'} is offloaded by accelerate's device_map, so its weights are not in memory. "
            "Pass offload=True, load the model without device_map, or build it on the meta device and pass weights=."
        )


def offloaded_tensors(model: nn.Module) -> Iterator[Offloaded]:
    for path, module, hook in _offloading_hooks(model):
        recurse = hook.place_submodules
        tensors = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
        for name, tensor in (each for each in tensors if each[1].is_meta):
            if type(tensor) not in (nn.Parameter, torch.Tensor):
                raise FxsplitError(
                    f'{path}.{name} is quantized, and offloaded by accelerate. Load the model with device_map="cpu".'
                )
            owner, _, member = name.rpartition(".")
            yield Offloaded(module.get_submodule(owner), member, *_source(hook.weights_map, name, tensor.dtype))


def declared_ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The pairs of parameters that transformers ties, by their paths. accelerate writes each to a file of its own."""
    for path, module in model.named_modules():
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            target, source = (f"{path}.{name}".lstrip(".") for name in pair)
            yield target, source


def stop_offloading(model: nn.Module) -> None:
    """Keep accelerate from putting the weights back when its hooks are removed."""
    for _, _, hook in list(_offloading_hooks(model)):
        hook.offload = False


def _offloading_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for path, module in model.named_modules():
        outer = vars(module).get("_hf_hook")
        yield from (
            (path, module, hook) for hook in getattr(outer, "hooks", [outer]) if getattr(hook, "offload", False)
        )


def _source(table: Any, key: str, dtype: torch.dtype) -> tuple[Hashable, Callable[[], torch.Tensor], str | None]:
    while hasattr(table, "prefix"):
        table, key = table.dataset, table.prefix + key
    in_memory = getattr(table, "state_dict", table)
    if key in in_memory:
        values = in_memory[key]
        return (values.data_ptr(), values.shape, values.stride()), lambda: values.to(dtype), None
    entry = table.index[key]
    if (file := entry.get("safetensors_file")) is None:
        return key, lambda: table[key].to(dtype), None
    read = functools.partial(read_view, file, entry.get("weight_name", key))
    if read().dtype == dtype:
        return read.args, read, file
    return read.args, lambda: read().to(dtype), None
