"""What transformers, PEFT and accelerate expect of a model that spans devices."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxsplit._compat.features import find
from fxsplit.integrations.caches import let_caches_take_any_device
from fxsplit.integrations.diffusers_pipelines import release_device
from fxsplit.integrations.hub_kernels import resume_kernels, suspend_kernels
from fxsplit.integrations.offloaded import check_not_offloaded
from fxsplit.integrations.pretrained import is_pretrained
from fxsplit.integrations.private_names import optional
from fxsplit.interrupts import Patch

_MARK = "_fxsplit"
_FIND_PACKED = "transformers.masking_utils:find_packed_sequence_indices"
_COLLECTOR = "transformers.utils.output_capturing:_active_collector"
_HANDLES = "_require_grads_hooks"


def announce(model: nn.Module) -> None:
    """Say in ``hf_device_map`` where the layers are now.

    ``Trainer`` keeps a model out of ``DataParallel`` only if the map has two devices, so one entry names no layer.
    The values are never the string "cpu", which would mean that a layer is offloaded.
    """
    tensors = (*model.named_parameters(), *model.named_buffers())
    layers = {name.rpartition(".")[0] or name: tensor.device for name, tensor in tensors}
    vars(model)["hf_device_map"] = (layers or {"": torch.device("cpu")}) | {_MARK: torch.device("cpu", 1)}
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
    resume_kernels(model)


def take_over(model: nn.Module) -> None:
    """Remove the hooks of accelerate's ``device_map``, and the kernels that were chosen for one device."""
    check_not_offloaded(model)
    remove_hooks(model)
    suspend_kernels(model)


def remove_hooks(model: nn.Module) -> None:
    for _, module in _hooked(model):
        sys.modules["accelerate"].hooks.remove_hook_from_module(module)
        if vars(module).get("forward") == type(module).forward.__get__(module):
            del module.forward


def _hooked(model: nn.Module) -> list[tuple[str, Any]]:
    return [(path, each) for path, each in model.named_modules() if {"_hf_hook", "_old_forward"} <= vars(each).keys()]


def drop_repeated_hooks(module: nn.Module) -> None:
    """Remove the redundant hooks that would keep ``module``'s graph from being reused.

    Each ``gradient_checkpointing_enable`` adds one more hook that makes the embeddings require gradients, and DPO and
    GRPO call it at every step. A copy does nothing if it directly follows one whose handle has been dropped.
    """
    for handle in vars(module).get(_HANDLES) or ():
        hooks = handle.hooks_dict_ref() or {}
        if len(hooks) > 1 and handle.id in hooks:
            code = hooks[handle.id].__code__
            removable = {each.id for inner in module.modules() for each in vars(inner).get(_HANDLES) or ()}
            is_repeat = False
            for key, hook in list(hooks.items()):
                if getattr(hook, "__code__", None) is not code:
                    is_repeat = False
                elif is_repeat:
                    del hooks[key]
                else:
                    is_repeat = key not in removable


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
