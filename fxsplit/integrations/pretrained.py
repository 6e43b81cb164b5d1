"""The steps of ``from_pretrained``, of transformers and of diffusers, on a model that is already built."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import sys
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat.torch_private import swap_contents, without_any_mode
from fxsplit.errors import FxsplitError, some_of, warn
from fxsplit.integrations.private_names import loaded_class, required
from fxsplit.interrupts import with_patches
from fxsplit.plans.paths import is_within

DIFFUSERS_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_PURPOSE = "load weights= as from_pretrained does"
_TRANSFORMERS_NAMES = (
    "core_model_loading:convert_and_load_state_dict_in_model",
    "conversion_mapping:get_model_conversion_mapping",
    "modeling_utils:LoadStateDictConfig",
    "modeling_utils:PreTrainedModel._get_dtype_plan",
    "modeling_utils:PreTrainedModel._adjust_missing_and_unexpected_keys",
)


def is_pretrained(module: object) -> bool:
    """Whether ``module`` is a transformers model."""
    return isinstance(module, loaded_class("transformers.modeling_utils:PreTrainedModel"))


def has_own_loader(module: nn.Module) -> bool:
    return is_pretrained(module) or isinstance(module, loaded_class(DIFFUSERS_MODEL))


def members(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, each under all of its names."""
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


def load_state(
    model: nn.Module,
    state: dict[str, Tensor],
    settings: Mapping[str, bytes],
    own: Container[Tensor],
    values: Callable[[Tensor], Tensor],
) -> Collection[str]:
    """Load ``state`` as the model's library would, and return the keys that it has no use for.

    Args:
        settings: The contents of the config files beside the checkpoint, by name.
        own: The model's tensors that have values already.
        values: Reads one of those.
    """
    if is_pretrained(model):
        _adopt_generation_settings(model, settings)
        _uncast_buffers(model, own)
        return _load_into_transformers(model, state, own)
    if has_own_loader(model):
        _rebuild_constants(model, own, values)
        return _load_into_diffusers(model, state)
    return model.load_state_dict(state, strict=False).unexpected_keys


def _load_into_transformers(model: Any, state: dict[str, Tensor], own: Container[Tensor]) -> Collection[str]:
    load, mapping_of, make_config, *_ = (required(f"transformers.{path}", _PURPOSE) for path in _TRANSFORMERS_NAMES)
    loading = sys.modules[load.__module__]
    before = dict(model.named_parameters(remove_duplicate=False))
    config = make_config(
        # Any entry for the disk keeps the loader on this thread.
        device_map={"": "meta", "_fxsplit": "disk"},
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
        weight_mapping=mapping_of(model),
    )
    no_progress_bar = [(loading, "tqdm", lambda items, **_: items)] if hasattr(loading, "tqdm") else []
    info, _ = with_patches(no_progress_bar, lambda: load(model, state, config))
    faults = [f"{name} is stored as {list(a)}, and needed as {list(b)}" for name, a, b in sorted(info.mismatched_keys)]
    faults += [f"The parts of {name} do not fit together" for name in info.conversion_errors]
    if faults:
        raise ValueError("\n".join(faults))
    _tie(model, before, info.missing_keys, own)
    model._adjust_missing_and_unexpected_keys(info)
    return info.unexpected_keys


def _tie(model: Any, before: Mapping[str, Tensor], missing: set[str], own: Container[Tensor]) -> None:
    """Tie what the config or the user has tied, unless the checkpoint or the user has given each its own values."""
    first = {tensor: name for name, tensor in reversed([*before.items()])}
    declared = {target: source for target, source in model.all_tied_weights_keys.items() if target in before}
    paired = {*declared, *declared.values()}
    ties = {name: first[each] for name, each in before.items() if name != first[each] and name not in paired} | declared
    for target, source in list(ties.items()):
        if missing.isdisjoint((target, source)):
            ours, theirs = model.get_parameter(target), model.get_parameter(source)
            if ours is theirs or torch.equal(ours, theirs):
                missing.add(target)
            else:
                warn(f"The checkpoint has different values for {target} and {source}, so they are no longer tied.")
                del ties[target]
        elif target in missing and before[target] in own and before[target] is not before[source]:
            del ties[target]
    model.all_tied_weights_keys = ties
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    model.all_tied_weights_keys = {target: source for target, source in declared.items() if target in ties}


def _adopt_generation_settings(model: Any, settings: Mapping[str, bytes]) -> None:
    """Take the checkpoint's ``generation_config``, but for the settings that the user has changed."""
    ours = getattr(model, "generation_config", None)
    file = next((name for name in ("generation_config.json", "config.json") if name in settings), None)
    if file is None or not getattr(ours, "_from_model_config", False):
        return
    kind: Any = type(ours)
    try:
        stored = json.loads(settings[file])
        theirs = kind.from_model_config(stored) if file == "config.json" else kind.from_dict(stored)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FxsplitError(f"The checkpoint's {file} cannot be used: {error}. Mend it, or fetch it again.") from None
    if hash(ours) != getattr(ours, "_original_object_hash", None):
        unset = vars(kind.from_model_config(model.config))
        changed = {name: value for name, value in vars(ours).items() if name not in unset or value != unset[name]}
        vars(theirs).update({name: copy.deepcopy(value) for name, value in changed.items() if name[0] != "_"})
    model.generation_config = theirs


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict()
    return {name: each for name, each in model.named_buffers(remove_duplicate=False) if name not in saved}


@contextlib.contextmanager
def _building_in(dtype: torch.dtype) -> Iterator[None]:
    """Build a model as ``from_pretrained`` does. If its class needs more than a config, the block is skipped."""
    with contextlib.ExitStack() as stack:
        for context in (without_any_mode(), torch.random.fork_rng([]), contextlib.suppress(TypeError)):
            stack.enter_context(context)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        yield


def _uncast_buffers(model: Any, own: Container[Tensor]) -> None:
    """Restore the dtype of buffers that ``from_pretrained`` keeps in float32, such as rotary tables, after a cast."""
    unsaved = _unsaved_buffers(model)
    cast = [name for name, each in unsaved.items() if each not in own and each.dtype in (torch.half, torch.bfloat16)]
    built: dict[str, Tensor] = {}
    if cast:
        with _building_in(model.dtype), torch.device("meta"):
            built = _unsaved_buffers(type(model)(copy.deepcopy(model.config)))
    for name in built.keys() & cast:
        unsaved[name].data = torch.empty_like(unsaved[name], dtype=built[name].dtype)


def _rebuild_constants(model: Any, own: Container[Tensor], values: Callable[[Tensor], Tensor]) -> None:
    """Recompute the tables that diffusers makes in ``__init__``, which are lost on ``meta`` or rounded by a cast."""

    def constants(root: nn.Module) -> dict[str, Tensor]:
        attributes = ((f"{path}.{name}", each) for path, at in root.named_modules() for name, each in vars(at).items())
        return _unsaved_buffers(root) | {name.lstrip("."): each for name, each in attributes if torch.is_tensor(each)}

    ours, built = constants(model), {}
    if ours:
        from accelerate import init_empty_weights

        with _building_in(model.dtype), init_empty_weights():
            built = constants(type(model).from_config(model.config))
    for name in ours.keys() & built.keys():
        is_lost = ours[name].is_meta and ours[name] not in own
        if is_lost or (ours[name] in own and values(ours[name]).cpu().equal(built[name].to(ours[name].dtype))):
            owner, _, member = name.rpartition(".")
            setattr(model.get_submodule(owner), member, built[name])


def _load_into_diffusers(model: Any, state: dict[str, Tensor]) -> Collection[str]:
    for name in ("_fix_state_dict_keys_on_load", "_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected"):
        required(f"diffusers:ModelMixin.{name}", _PURPOSE)
    model._fix_state_dict_keys_on_load(state)
    kept = model._keep_in_fp32_modules or []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in state and tensor.is_floating_point() and not set(name.split(".")).isdisjoint(kept):
            tensor.data = tensor.data.float()
    unused = model.load_state_dict(state, strict=False).unexpected_keys
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    return [key for key in unused if not any(re.search(each, key) for each in ignored)]


def initialize(model: nn.Module, empty: Collection[str], filled: Collection[str], loaded: Collection[str]) -> None:
    """Have the transformers models in ``model`` compute those of the ``empty`` tensors that ``from_pretrained`` would.

    Args:
        filled: The tensors that a checkpoint has filled.
        loaded: The paths of the modules that were given a checkpoint. Only there may a weight be new.
    """
    for path, inner in _outermost_pretrained(model, ""):
        prefix = f"{path}." if path else ""
        names = [name.removeprefix(prefix) for name in empty if is_within(name, path)]
        saved = inner.state_dict(keep_vars=True)
        if path in loaded:
            stacks = {_stack_of(name.removeprefix(prefix)) for name in filled if is_within(name, path)} - {None}
            # The library knows which keys a checkpoint need not have.
            info = SimpleNamespace(missing_keys=saved.keys() & names, unexpected_keys=set())
            inner._adjust_missing_and_unexpected_keys(info)
            absent = [name for name in names if name in info.missing_keys]
            # A new head is usual. A gap in a stack of layers means a wrong config, or a part of a checkpoint.
            if any(_stack_of(name) in stacks and saved[name].dim() > 1 for name in absent):
                continue
            if new := [prefix + name for name in absent if isinstance(saved[name], nn.Parameter)]:
                warn(f"The checkpoint lacks {some_of(new)}, so they are newly initialized and need training.")
        else:
            names = [name for name in names if name not in saved]
        if names:
            _initialize(inner, names)


def _outermost_pretrained(module: nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    if is_pretrained(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost_pretrained(child, f"{path}.{name}".lstrip("."))


def _stack_of(name: str) -> str | None:
    """``model.layers`` for ``model.layers.3.mlp.up_proj.weight``."""
    numbered = re.match(r"(.*?)\.\d+\.", name)
    return numbered[1] if numbered else None


def _initialize(model: Any, names: Collection[str]) -> None:
    """Give the tensors ``names`` memory, and run the model's initialization on them alone."""
    tensors: dict[str, Any] = members(model)
    for tensor in tensors.values():
        tensor._is_hf_initialized = True
    for tensor in {tensors[name] for name in names}:
        del tensor._is_hf_initialized
        swap_contents(tensor, torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad), type(tensor))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
