"""The eager executor: the user's own Python, with tensors moved to where the plan put the weights."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import Guard
from fxsplit.capture.audit.owners import defined_in, is_trusted
from fxsplit.capture.inputs import is_transparent
from fxsplit.devices import backend_at
from fxsplit.interrupts import with_cleanup, with_patches
from fxsplit.runtime.draws import following
from fxsplit.runtime.eager.autocast import Setting, SharedAutocast
from fxsplit.runtime.eager.autograd_patches import PATCHES, RUNNING, Resume
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.runtime.eager.user_objects import with_results_on
from fxsplit.runtime.streaming.loader import Loader, Streamed
from fxsplit.trees import reachable_tensors

T = TypeVar("T")

#: Tries to run a call as a graph, and returns its result in a tuple if it did.
TryGraph = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], tuple[Any] | None]


@dataclass(frozen=True)
class Whereabouts:
    """Where a module's tensors are.

    Attributes:
        device: The one device that has them all; None if there are none, or if they span several.
        spans: Whether the plan has them on several devices. CPU workers count as different ones.
        sealed: Whether it can run without the function mode: it is all library code, which touches only its arguments
            and its own tensors, and none of those is streamed.
        remote: Whether some are on another machine, where only a graph runs well. Its ``device`` is then None.
        is_custom_layer: Whether it is the user's code, without children or hooks. It may launch kernels by address.
    """

    device: torch.device | None
    spans: bool
    sealed: bool
    remote: bool
    is_custom_layer: bool


class Map:
    """The whereabouts of each module of a model, for as long as ``guard`` holds."""

    def __init__(self, model: nn.Module, homes: dict[int, str], streamed: Streamed) -> None:
        self.whereabouts: dict[nn.Module, Whereabouts] = {}
        self.devices = list(dict.fromkeys(map(streamed.device_of, (*model.parameters(), *model.buffers()))))
        self.own_modules = [module for module in model.modules() if not is_trusted(type(module).__module__)]
        #: The modules in which a call may keep tensors.
        self.holders = {*self.own_modules, *(each for each in model.modules() if list(each.buffers(recurse=False)))}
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
        remote = not backend_at(*devices).runs_python
        device = devices.pop() if len(devices) == 1 and not remote else None
        is_custom_layer = not (is_library or hooks or list(module.children()))
        self.whereabouts[module] = Whereabouts(device, len(spread) > 1, sealed, remote, is_custom_layer)
        return spread


def current_call(owner: object) -> EagerCall | None:
    call = RUNNING.call
    return call if isinstance(call, EagerCall) and call.owner is owner else None


class EagerCall:
    """One call from outside, during which the model's submodules report to ``run_module``.

    Args:
        home: The device of the call's inputs, and so of its results.
    """

    def __init__(
        self, owner: object, map: Map, try_graph: TryGraph | None, home: torch.device | None, loader: Loader | None
    ) -> None:
        self.owner, self._map, self._try_graph, self._home = owner, map, try_graph, home
        self.accelerators = [device for device in map.devices if device.type != "cpu"]
        is_mixed = 0 < len(self.accelerators) < len(map.devices)
        autocast = SharedAutocast.of(self.accelerators[0]) if is_mixed else None
        self._mode = Colocate({*map.devices, home} if home else map.devices, autocast, loader)
        #: Set inside a sealed module, or a graph, where calls of submodules need not come here.
        self.sealed = False

    def run(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call. ``function`` is ``module``'s own Python."""
        autocast, earlier = self._mode.autocast, self._stored_scalars()
        setting = (autocast.dtype, autocast.dtype) if autocast else None
        python = functools.partial(self._run_python, module, function, args, kwargs)
        call = functools.partial(self._as_current, setting, python)
        with following(self._home, self.accelerators):
            result = with_results_on(self._home, self._map.devices, self._map.holders, module, (args, kwargs), call)
        self._gather_scalars(earlier)
        return result

    def run_module(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a submodule that the model's Python has called: as a graph if it spans devices and has one."""
        integrations.drop_repeated_hooks(module)
        where = self._map.whereabouts.get(module)
        if where is not None and (where.spans or where.remote) and self._try_graph is not None:
            result = self._without_mode(functools.partial(self._try_graph, module, function, args, kwargs))
            if result is not None:
                return result[0]
        return integrations.finish_call(module, self._run_python(module, function, args, kwargs))

    def apply_function(self, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a custom autograd function with its operands on one device, since its kernels may take addresses."""
        if self.sealed or self._mode not in private.function_modes():
            return apply(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        devices = {each.device for each in tensors if self._map.owns(each)}
        # One that is given the weights of several devices runs whole layers, as a reversible block does.
        device = None if len(devices) > 1 else devices.pop() if devices else self._mode.preferred_device(tensors)
        return self._mode.call_with_addresses(device, apply, args, kwargs, self._map.owns)

    def resumer(self, *, repeats_forward: bool) -> Resume | None:
        """A function with which backward runs code as if at the present point of the call; None if it need not."""
        if self.sealed:
            return None
        origin = self.owner, self._map, self._try_graph, self._home, self._mode.loader
        autocast = self._mode.autocast if repeats_forward else None
        setting = autocast.setting() if autocast else None

        def resume(action: Callable[[], Any]) -> Any:
            call = EagerCall(*origin)
            call._mode.autocast = autocast or call._mode.autocast
            return call._as_current(setting, functools.partial(call._mode.call_with_addresses, None, action, (), {}))

        return resume

    def _as_current(self, setting: Setting | None, action: Callable[[], T]) -> T:
        """Run ``action`` as this thread's eager call. Whatever happens, even Ctrl-C, leave the thread as it was."""
        outer, autocast = RUNNING.call, self._mode.autocast
        restore_autocast = autocast.restorer() if autocast else None

        def enter_and_run() -> T:
            RUNNING.call = self
            if autocast and setting:
                autocast.apply(setting)
            return with_patches(PATCHES, functools.partial(self._mode.run, action))

        def leave() -> None:
            RUNNING.call = outer
            if restore_autocast:
                restore_autocast()

        return with_cleanup(enter_and_run, leave)

    def _run_python(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        where, mode = self._map.whereabouts.get(module), self._mode
        takes_foreign = any(map(self._map.is_foreign, (*args, *kwargs.values())))
        if where is None or where.device is None:
            return mode.call_with_addresses(None, function, args, kwargs)
        mode.latest = where.device
        if where.sealed and not takes_foreign and not (mode.autocast and private.any_autocast_enabled()):
            # The mode costs a few microseconds on every op, and a sealed module does not need it.
            return self._without_mode(functools.partial(mode.call_on, where.device, function, args, kwargs))
        mode.make_current(where.device)
        device = where.device if where.is_custom_layer else None
        # A kernel that is launched outside a custom function has no gradient. A copy would hide part of one from hooks.
        return mode.call_with_addresses(device, function, args, kwargs, lambda tensor: tensor.requires_grad)

    def _without_mode(self, action: Callable[[], T]) -> T:
        outer, self.sealed = self.sealed, True
        try:
            return self._mode.run_outside(action)
        finally:
            self.sealed = outer

    def _stored_scalars(self) -> dict[tuple[nn.Module, str], torch.Tensor]:
        members = ((module, *member) for module in self._map.own_modules for member in vars(module).items())
        return {(module, name): each for module, name, each in members if type(each) is torch.Tensor and not each.dim()}

    def _gather_scalars(self, earlier: dict[tuple[nn.Module, str], torch.Tensor]) -> None:
        """Bring the losses that this call has stored in attributes to the caller's device, where they can be added.

        A scalar stays if a copy could be told from it: one from before the call, or one whose gradient is watched.
        """
        kept = set(earlier.values())
        for (module, name), scalar in self._stored_scalars().items() if self._home else ():
            watched = (scalar.requires_grad and scalar.is_leaf) or scalar.retains_grad or private.tensor_hooks(scalar)
            if scalar.device in self._map.devices and scalar not in kept and not watched:
                with torch.set_grad_enabled(scalar.requires_grad):
                    vars(module)[name] = scalar.to(self._home)
