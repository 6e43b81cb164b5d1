"""Where each module of a placed model has its tensors, and so how an eager call has to run it."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import Guard
from fxsplit.capture.audit.owners import defined_in, is_trusted
from fxsplit.capture.inputs import is_transparent
from fxsplit.devices import backend_at
from fxsplit.runtime.streaming.loader import Streamed
from fxsplit.trees import reachable_tensors


@dataclass(frozen=True)
class Whereabouts:
    """Where a module's tensors are.

    Attributes:
        device: The one device that has them all; None if there are none, or if they span several.
        spans: Whether the plan has them on several devices. CPU workers count as different ones.
        sealed: Whether it can run without the function mode: it is all library code, which touches only its arguments
            and its own tensors, and none of those is streamed.
        needs_graph: Whether some are on a device that cannot run Python. Its ``device`` is then None.
        is_custom_layer: Whether it is the user's code, without children or hooks. It may launch kernels by address.
    """

    device: torch.device | None
    spans: bool
    sealed: bool
    needs_graph: bool
    is_custom_layer: bool


class ModelMap:
    """The whereabouts of each module of a model, for as long as ``guard`` holds."""

    def __init__(self, model: nn.Module, homes: dict[int, str], streamed: Streamed) -> None:
        self.whereabouts: dict[nn.Module, Whereabouts] = {}
        self.devices = list(dict.fromkeys(map(streamed.device_of, (*model.parameters(), *model.buffers()))))
        #: The modules in which a call may keep tensors: the user's own, and those with buffers.
        self.holders = [
            module
            for module in model.modules()
            if not is_trusted(type(module).__module__) or list(module.buffers(recurse=False))
        ]
        self._homes, self._streamed = homes, streamed
        self._filled_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._survey(model)
        tables = [vars(module)[table] for module in self.whereabouts for table in private.HOOK_TABLES]
        forwards = [(vars(module), "forward") for module in self.whereabouts]
        self.guard = Guard([*private.GLOBAL_HOOK_TABLES, *tables], entries=forwards)

    def owns(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._homes

    def is_foreign(self, argument: Any) -> bool:
        """Whether ``argument`` may hold tensors of other devices, and cannot be replaced by a copy with them moved.

        The caller would not see what a module adds to a copy of a list. An object that was empty when it first came,
        such as a new KV cache, holds only what these layers put in it, and so is safe.
        """
        if argument is None or type(argument) is tuple or is_transparent(argument) or id(argument) in self._filled_here:
            return False
        if isinstance(argument, list | dict) or any(tensor.dim() for tensor in reachable_tensors(argument)):
            return not isinstance(argument, nn.utils.rnn.PackedSequence)
        with contextlib.suppress(TypeError):
            self._filled_here[id(argument)] = argument
        return False

    def _survey(self, module: nn.Module) -> dict[Any, torch.device]:
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        used_on = self._streamed.device_of
        spread = {(self._homes.get(id(tensor)), used_on(tensor)): used_on(tensor) for tensor in tensors}
        for child in module.children():
            spread |= self._survey(child)
        hooks = private.hooks_of(module)
        is_library = all(is_trusted(defined_in(each)) for each in (type(module), module.forward, *hooks))
        sealed = isinstance(module, torch.jit.ScriptModule) or (
            is_library
            # A library that hooks `forward`, as diffusers' step caches do, may bring in other layers' tensors.
            and not isinstance(module.forward, functools.partial | types.FunctionType)
            and not any(tensor in self._streamed.devices for tensor in tensors)
            and all(self.whereabouts[child].sealed for child in module.children())
            and not any(isinstance(value, torch.Tensor) for value in vars(module).values())
        )
        devices = set(spread.values())
        needs_graph = not backend_at(*devices).runs_python
        device = devices.pop() if len(devices) == 1 and not needs_graph else None
        is_custom_layer = not (is_library or hooks or list(module.children()))
        self.whereabouts[module] = Whereabouts(device, len(spread) > 1, sealed, needs_graph, is_custom_layer)
        return spread
