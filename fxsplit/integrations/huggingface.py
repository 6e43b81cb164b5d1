"""What transformers, PEFT and accelerate expect of a model that spans devices."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxsplit._compat.features import find
from fxsplit.errors import FxsplitError
from fxsplit.integrations.caches import let_caches_take_any_device
from fxsplit.integrations.diffusers_pipelines import release_device
from fxsplit.integrations.pretrained import is_pretrained
from fxsplit.integrations.private_names import optional
from fxsplit.interrupts import Patch, with_cleanup, with_patches

_MARK = "_fxsplit"
_FIND_PACKED = "transformers.masking_utils:find_packed_sequence_indices"
_COLLECTOR = "transformers.utils.output_capturing:_active_collector"
_RESET_KERNELS = "transformers:PreTrainedModel.reset_kernels"
_HAD_KERNELS = "_fxsplit_suspended_kernels"
#: For each model, the hooks that its ``enable_input_require_grads`` has been seen to register.
_INPUT_HOOKS: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class _DeviceMap(dict[str, torch.device]):
    """Guards do not look into fxsplit's own objects, so updating this in place costs no trace."""


def announce(model: nn.Module) -> None:
    """Say in ``hf_device_map`` where the layers are now.

    ``Trainer`` keeps a model out of ``DataParallel`` only if the map has two devices, so one entry names no layer.
    The values are never the string "cpu", which would mean that a layer is offloaded.
    """
    tensors = (*model.named_parameters(), *model.named_buffers())
    layers = {name.rpartition(".")[0] or name: tensor.device for name, tensor in tensors}
    if not isinstance(device_map := vars(model).get("hf_device_map"), _DeviceMap):
        device_map = vars(model)["hf_device_map"] = _DeviceMap()
    device_map.clear()
    device_map.update((layers or {"": torch.device("cpu")}) | {_MARK: torch.device("cpu", 1)})
    if any(map(is_pretrained, model.modules())):
        _let_pipelines_take_a_device()
        # Traces and calls of any model look for these, but only a transformers model would miss them.
        optional(_FIND_PACKED, "keep attention free of masks")
        optional(_COLLECTOR, "run a part of an eager model as a graph")
        let_caches_take_any_device()


@functools.cache
def _let_pipelines_take_a_device() -> None:
    """A transformers ``pipeline`` refuses ``device=`` for a model with a map. A split model takes inputs anywhere."""
    if (kind := optional("transformers.pipelines.base:Pipeline", "let pipeline() take device=")) is None:
        return
    initialize = kind.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if _MARK in (getattr(model, "hf_device_map", None) or ()):
            kwargs.pop("device", None)
        initialize(self, model, *args, **kwargs)

    kind.__init__ = __init__


def withdraw(model: nn.Module) -> None:
    """Undo ``announce`` and ``take_over``."""
    vars(model).pop("hf_device_map", None)
    release_device(model)
    for module in model.modules():
        # The kernels return at the next train() or eval(), for the device that the model is on by then.
        if vars(module).pop(_HAD_KERNELS, False):
            vars(module)["_use_kernels"] = True


def take_over(model: nn.Module) -> None:
    """Remove the hooks of accelerate's ``device_map``, and the kernels that were chosen for one device."""
    check_not_offloaded(model)
    remove_hooks(model)
    for module in filter(is_pretrained, model.modules()):
        is_default = getattr(module, "use_kernels", False) and getattr(module, "kernel_config", None) is None
        if is_default and _HAD_KERNELS not in vars(module) and optional(_RESET_KERNELS, "turn hub kernels off"):
            _suspend_kernels(module)


def _suspend_kernels(model: Any) -> None:
    """Hub kernels would fail in layers on another type of device, and a graph cannot hold their backward."""
    vars(model)[_HAD_KERNELS] = True
    # Resetting would also remove a forward that the user has put on a layer.
    own = [(at, at.forward) for at in model.modules() if "forward" in vars(at) and "_kernel_repo" not in vars(at)]

    def restore() -> None:
        for layer, forward in own:
            layer.forward = forward

    with_cleanup(lambda: with_patches([(model, "_kernels_device", torch.device("cpu"))], model.reset_kernels), restore)


def remove_hooks(model: nn.Module) -> None:
    for module in model.modules():
        if {"_hf_hook", "_old_forward"} <= vars(module).keys():
            sys.modules["accelerate"].hooks.remove_hook_from_module(module)
            if vars(module).get("forward") == type(module).forward.__get__(module):
                del module.forward


def offloading_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """accelerate's hooks that load a module's weights for each call, with that module's path and the module."""
    for path, module in model.named_modules():
        outer = vars(module).get("_hf_hook")
        yield from ((path, module, at) for at in getattr(outer, "hooks", [outer]) if getattr(at, "offload", False))


def check_not_offloaded(model: nn.Module) -> None:
    for path, _, _ in offloading_hooks(model):
        raise FxsplitError(
            f"{path or 'The model'} is offloaded by accelerate's device_map, so its weights are not in memory. "
            "Pass offload=True, load the model without device_map, or build it on the meta device and pass weights=."
        )


def declared_ties(model: nn.Module) -> Iterator[list[str]]:
    """The paths of each parameter that transformers ties, and of the one that it is tied to."""
    for path, module in model.named_modules():
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            yield [f"{path}.{name}".lstrip(".") for name in pair]


def drop_repeated_hooks(module: nn.Module) -> None:
    """Remove the redundant hooks that would keep ``module``'s graph from being reused.

    Each ``gradient_checkpointing_enable`` adds one more hook that makes the embeddings require gradients, and DPO and
    GRPO call it at every step. The model forgets the handle of its earlier hook, which therefore stays for good, and
    makes the copies that directly follow it redundant.
    """
    for handle in vars(module).get("_require_grads_hooks") or ():
        if (latest := (hooks := handle.hooks_dict_ref() or {}).get(handle.id)) is not None:
            own, is_redundant = _INPUT_HOOKS.setdefault(module, weakref.WeakSet()), False
            for key, hook in list(hooks.items()):
                is_copy = getattr(hook, "__code__", None) is latest.__code__
                if is_copy and is_redundant:
                    del hooks[key]
                else:
                    is_redundant = is_copy and hook in own and hook is not latest
            own.add(latest)


def is_collecting() -> bool:
    """Whether a running model's hooks are gathering its layers' outputs, which a graph of those layers would skip."""
    if "transformers.modeling_utils" not in sys.modules:
        return False
    if (collector := find(_COLLECTOR, otherwise=None)) is not None:
        return bool(collector.get())
    # Without it, any transformers model that is running may be collecting.
    return any(is_pretrained(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(sys._getframe()))


def tracing_patches(counts_up: Callable[[torch.Tensor], bool]) -> list[Patch]:
    """Spare a traced decoder its full attention mask, which would rule out flash attention.

    Unable to read positions, transformers assumes packed sequences. The graph shows when they just count up.
    """
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or (find_packed := find(_FIND_PACKED, otherwise=None)) is None:
        return []

    def find_unless_counting(positions: torch.Tensor) -> torch.Tensor | None:
        return None if counts_up(positions) else find_packed(positions)

    return [(masking, "find_packed_sequence_indices", find_unless_counting)]
