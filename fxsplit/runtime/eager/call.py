"""The eager executor: the user's own Python, with tensors moved to where the plan put the weights."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.guards import Guard
from fxsplit.capture.inputs import is_transparent
from fxsplit.capture.libraries import defined_in, is_trusted
from fxsplit.devices import REMOTES
from fxsplit.interrupts import with_cleanup
from fxsplit.runtime.eager.autocast import Setting, SharedAutocast
from fxsplit.runtime.eager.backward import Resume, resuming_in_backward
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.runtime.returned import results_to
from fxsplit.runtime.streaming.loader import Loader, Streamed
from fxsplit.trees import reachable_tensors

T = TypeVar("T")

_LOCAL = threading.local()

#: Tries to run a call as a graph, and returns its result in a tuple if it did.
TryGraph = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], tuple[Any] | None]


@dataclass(frozen=True)
class Whereabouts:
    """Where a module's tensors are.

    Attributes:
        device: The one device that has them all; None if there are none, or if they span several.
        sealed: Whether it is all library code, which touches no tensors but its arguments and its own, and
            none of those is streamed.
        remote: Whether some are on another machine, where only a graph runs well. Its ``device`` is then None.
    """

    device: torch.device | None
    spans: bool
    sealed: bool
    remote: bool


class Map:
    """The whereabouts of each module of a model, for as long as ``guard`` holds."""

    def __init__(self, model: nn.Module, homes: dict[int, str], streamed: Streamed) -> None:
        self.whereabouts: dict[nn.Module, Whereabouts] = {}
        self.devices = list(dict.fromkeys(map(streamed.device_of, (*model.parameters(), *model.buffers()))))
        self.own_modules = [module for module in model.modules() if not is_trusted(type(module).__module__)]
        self._homes, self._streamed = homes, streamed
        self._filled_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._survey(model)
        tables = [vars(module)[table] for module in self.whereabouts for table in private.HOOK_TABLES]
        self.guard = Guard([*private.GLOBAL_HOOK_TABLES, *tables])

    def is_foreign(self, argument: Any) -> bool:
        """Whether ``argument`` may hold tensors that are on other devices than their users, and cannot be moved.

        A copy of a list would miss what a module adds. An object that came empty, such as a new KV cache,
        holds only what these layers put in it.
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
        code = [type(module), module.forward, *private.hooks_of(module)]
        sealed = isinstance(module, torch.jit.ScriptModule) or (
            all(is_trusted(defined_in(each)) for each in code)
            and not any(tensor in self._streamed.devices for tensor in tensors)
            and all(self.whereabouts[child].sealed for child in module.children())
            and not any(isinstance(value, torch.Tensor) for value in vars(module).values())
        )
        devices = set(spread.values())
        remote = not devices.isdisjoint(REMOTES)
        device = devices.pop() if len(devices) == 1 and not remote else None
        self.whereabouts[module] = Whereabouts(device, len(spread) > 1, sealed, remote)
        return spread


def current_call(owner: object) -> EagerCall | None:
    call = getattr(_LOCAL, "call", None)
    return call if call is not None and call.owner is owner else None


class EagerCall:
    """One call from outside, during which the model's submodules report to ``run_module``.

    Args:
        home: The device of the call's inputs.
    """

    def __init__(
        self, owner: object, map: Map, try_graph: TryGraph | None, home: torch.device | None, loader: Loader | None
    ) -> None:
        self.owner, self._map, self._try_graph, self._home = owner, map, try_graph, home
        self.accelerators = [device for device in map.devices if device.type != "cpu"]
        is_mixed = 0 < len(self.accelerators) < len(map.devices)
        autocast = SharedAutocast.of(self.accelerators[0]) if is_mixed else None
        self._mode = Colocate({*map.devices, home} if home else map.devices, autocast, loader)
        #: Set inside a sealed module, whose submodules need no attention.
        self.sealed = False

    def run(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call. ``function`` is ``module``'s own Python."""
        autocast = self._mode.autocast
        action = functools.partial(self._run_python, module, function, args, kwargs)
        result = self._attend((autocast.dtype, autocast.dtype) if autocast else None, action)
        if self._home is not None:
            self._gather_scalars(self._home)
        return results_to(self._home, result)

    def run_module(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a submodule that the model's Python has called: as a graph if it spans devices and has one."""
        args, kwargs = integrations.prepare_call(module, args, kwargs)
        where = self._map.whereabouts.get(module)
        if where is not None and (where.spans or where.remote) and self._try_graph is not None:
            result = self._unattended(functools.partial(self._try_graph, module, function, args, kwargs))
            if result is not None:
                return result[0]
        return integrations.finish_call(module, self._run_python(module, function, args, kwargs))

    def resumer(self, *, repeats_forward: bool) -> Resume | None:
        """How backward can come back to the present point of the call; None if it need not."""
        if self.sealed:
            return None
        origin = self.owner, self._map, self._try_graph, self._home, self._mode.loader
        autocast = self._mode.autocast if repeats_forward else None
        setting = autocast.setting() if autocast else None

        def resume(action: Callable[[], Any]) -> Any:
            call = EagerCall(*origin)
            call._mode.autocast = autocast or call._mode.autocast
            return call._attend(setting, action)

        return resume

    def _attend(self, autocast: Setting | None, action: Callable[[], T]) -> T:
        """Run ``action`` as this thread's eager call."""
        outer, mode = getattr(_LOCAL, "call", None), self._mode

        def attended() -> T:
            _LOCAL.call = self
            run = functools.partial(resuming_in_backward, self, functools.partial(mode.run, action))
            return mode.autocast.with_setting(autocast, run) if mode.autocast and autocast else run()

        return with_cleanup(attended, lambda: setattr(_LOCAL, "call", outer))

    def _run_python(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        where, mode = self._map.whereabouts.get(module), self._mode
        takes_foreign = any(map(self._map.is_foreign, (*args, *kwargs.values())))
        if where is None or where.device is None:
            return function(*args, **kwargs)
        mode.latest = where.device
        if not where.sealed or takes_foreign or (mode.autocast and private.any_autocast_enabled()):
            mode.make_current(where.device)
            return function(*args, **kwargs)
        # The mode costs a few microseconds on every op, and a sealed module does not need it.
        return self._unattended(functools.partial(mode.call_on, where.device, function, args, kwargs))

    def _gather_scalars(self, device: torch.device) -> None:
        """Bring losses that the model keeps in attributes to the caller, who may add them up."""
        for module in self._map.own_modules:
            members = vars(module)
            for name, value in list(members.items()):
                if type(value) is torch.Tensor and value.dim() == 0 and value.device != device:
                    members[name] = value.to(device)

    def _unattended(self, action: Callable[[], T]) -> T:
        outer, self.sealed = self.sealed, True
        try:
            return self._mode.run_outside(action)
        finally:
            self.sealed = outer
