"""How ``from_pretrained`` would fill a transformers model: renamed keys, fused tensors and computed buffers."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit.errors import FxsplitError

Read = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    """How one of a model's tensors is made from a checkpoint's ``keys``. Without ``convert``, it is the one key."""

    keys: tuple[str, ...]
    convert: Callable[[Read], torch.Tensor] | None = None

    def make(self, read: Read) -> torch.Tensor:
        return self.convert(read) if self.convert else read(self.keys[0])


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def recipes(model: Any, keys: Iterable[str], describe: Read) -> dict[str, Recipe]:
    """For each name that a checkpoint with ``keys`` can fill, how. ``describe`` reads a key without its values."""
    if not is_pretrained(model):
        return {key: Recipe((key,)) for key in keys}
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, names = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found: dict[str, Recipe] = {}
    parts: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names:
            if not any(re.search(obsolete, key) for obsolete in model._keys_to_ignore_on_load_unexpected or ()):
                found.setdefault(key, Recipe((key,)))
        elif pattern is None:
            found[name] = Recipe((key,))
        else:
            parts.setdefault(name, {})[key] = pattern
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, patterns in parts.items():
        convert = functools.partial(_convert, model, by_pattern[next(iter(patterns.values()))], name, patterns)
        try:
            made = convert(describe)
        except (RuntimeError, ValueError, LookupError) as error:
            raise FxsplitError(f"The checkpoint's parts of {name} do not fit together: {error}") from error
        found |= {each: Recipe(tuple(patterns), functools.partial(_pick, convert, each)) for each in made}
    return found


def _convert(model: Any, converter: Any, name: str, patterns: dict[str, str], read: Read) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, functools.partial(read, key))
    return converter.convert(name, model=model, config=model.config)


def _pick(convert: Callable[[Read], dict[str, Any]], name: str, read: Read) -> torch.Tensor:
    made = convert(read)[name]
    return made[0] if isinstance(made, list) else made


def rebuild_buffers(model: nn.Module, wanted: Collection[str]) -> dict[str, torch.Tensor]:
    """The values of those ``wanted`` buffers that transformers computes instead of storing, such as rotary tables."""
    rebuilt: dict[str, torch.Tensor] = {}
    for prefix, inner in _outermost_pretrained(model, ""):
        if names := [name.removeprefix(prefix) for name in wanted if name.startswith(prefix)]:
            # A buffer that ends up the same from two different starts was really computed.
            first, second = (_initialized(inner, names, start) for start in (0, 1))
            rebuilt |= {
                prefix + name: first[name]
                for name in names
                if not first[name].is_meta and torch.equal(first[name], second[name])
            }
    return rebuilt


def _outermost_pretrained(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if is_pretrained(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost_pretrained(child, f"{prefix}{name}.")


def _initialized(model: Any, names: Collection[str], start: int) -> dict[str, torch.Tensor]:
    """Run the model's initialization on a copy in which only the buffers ``names`` have memory."""
    twins: dict[int, Any] = {id(each): torch.empty_like(each, device="meta") for each in model.buffers()}
    for each in model.parameters():
        twins[id(each)] = nn.Parameter(torch.empty_like(each, device="meta"), requires_grad=False)
    for twin in twins.values():
        twin._is_hf_initialized = True
    twins |= {id(each): torch.full_like(each, start, device="cpu") for each in map(model.get_buffer, names)}
    skeleton = copy.deepcopy(model, twins)
    for module in skeleton.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng([]), torch.device("cpu"):
        skeleton.initialize_weights()
    return {name: skeleton.get_buffer(name) for name in names}
