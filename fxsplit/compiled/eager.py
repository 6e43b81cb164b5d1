"""The eager executor: the user's own Python, with tensors moved to where the plan put the weights."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from fxsplit import integrations
from fxsplit import torch_private as private
from fxsplit.capture.guards import Guard
from fxsplit.capture.inputs import is_transparent
from fxsplit.capture.libraries import defined_in, is_trusted
from fxsplit.compiled.backward import Resume, resuming_in_backward
from fxsplit.compiled.operands import Colocate
from fxsplit.remote.stream import stream_at
from fxsplit.trees import reachable_tensors

_LOCAL = threading.local()

#: Tries to run a call as a graph, and returns its result in a tuple if it did.
TryGraph = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], tuple[Any] | None]


@dataclass(frozen=True)
class Region:
    """Where a module's tensors are.

    Attributes:
        device: The one device that has them all; None if there are none, or if they span several.
        sealed: Whether it is all library code, which touches no tensors but its arguments and its own.
        remote: Whether some are on another machine, where only a graph runs well. Its ``device`` is then None.
    """

    device: torch.device | None
    spans: bool
    sealed: bool
    remote: bool


class Map:
    """The region of each module of a model, for as long as ``guard`` holds."""

    def __init__(self, model: nn.Module, homes: dict[int, str]) -> None:
        self.regions: dict[nn.Module, Region] = {}
        self.devices = list({tensor.device for tensor in model.parameters() if not tensor.is_cpu})
        self.own_modules = [module for module in model.modules() if not is_trusted(type(module).__module__)]
        self._homes = homes
        self._filled_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._survey(model)
        tables = [vars(module)[table] for module in self.regions for table in private.HOOK_TABLES]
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
        spread = {(self._homes.get(id(tensor)), tensor.device): tensor.device for tensor in tensors}
        for child in module.children():
            spread |= self._survey(child)
        code = [type(module), module.forward, *private.hooks_of(module)]
        sealed = isinstance(module, torch.jit.ScriptModule) or (
            all(is_trusted(defined_in(each)) for each in code)
            and all(self.regions[child].sealed for child in module.children())
            and not any(isinstance(value, torch.Tensor) for value in vars(module).values())
        )
        devices = set(spread.values())
        remote = any(map(stream_at, devices))
        device = devices.pop() if len(devices) == 1 and not remote else None
        self.regions[module] = Region(device, len(spread) > 1, sealed, remote)
        return spread


def current_call(owner: object) -> EagerCall | None:
    call = getattr(_LOCAL, "call", None)
    return call if call is not None and call.owner is owner else None


class EagerCall:
    """One call from outside, during which the model's submodules report to ``run_module``."""

    def __init__(self, owner: object, map: Map, try_graph: TryGraph | None) -> None:
        self.owner, self._map, self._try_graph = owner, map, try_graph
        self._mode = Colocate()
        #: Set inside a sealed module, whose submodules need no attention.
        self.sealed = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _LOCAL.call = getattr(_LOCAL, "call", None), self
        try:
            with resuming_in_backward(self._resumer, self._map.devices), self._mode:
                yield
        finally:
            _LOCAL.call = outer

    def run_module(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = integrations.prepare_call(module, args, kwargs)
        region = self._map.regions.get(module)
        if region is not None and (region.spans or region.remote) and self._try_graph is not None:
            with self._unattended():
                result = self._try_graph(module, function, args, kwargs)
            if result is not None:
                return result[0]
        return integrations.finish_call(module, self.run_python(module, function, args, kwargs))

    def run_python(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        region = self._map.regions.get(module)
        takes_foreign = any(map(self._map.is_foreign, (*args, *kwargs.values())))
        if region is None or region.device is None:
            return function(*args, **kwargs)
        self._mode.latest = region.device
        if not region.sealed or takes_foreign:
            return function(*args, **kwargs)
        # The mode costs a few microseconds on every op, and a sealed module does not need it.
        with self._unattended():
            return self._run_sealed(region.device, function, args, kwargs)

    def gather_scalars(self, device: torch.device) -> None:
        """Bring losses that the model keeps in attributes to the caller, who may add them up."""
        for module in self._map.own_modules:
            members = vars(module)
            for name, value in members.items():
                if type(value) is torch.Tensor and value.dim() == 0 and value.device != device:
                    members[name] = value.to(device)

    def _run_sealed(
        self, device: torch.device, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        copies: list[tuple[torch.Tensor, torch.Tensor, int]] = []

        def bring(value: Any) -> Any:
            if isinstance(value, nn.utils.rnn.PackedSequence):
                return cast(Any, value).to(device=device)
            if type(value) is tuple:
                return tuple(map(bring, value))
            if not isinstance(value, torch.Tensor) or value.device == device:
                return value
            copy = self._mode.bring(value, device)
            copies.append((value, copy, private.version(copy)))
            return copy

        result = function(*map(bring, args), **{name: bring(value) for name, value in kwargs.items()})
        for original, copy, version in copies:
            if private.version(copy) != version:
                original.copy_(copy)
        return result

    @contextlib.contextmanager
    def _unattended(self) -> Iterator[None]:
        outer, self.sealed = self.sealed, True
        try:
            with self._mode.lifted():
                yield
        finally:
            self.sealed = outer

    def _resumer(self) -> Resume | None:
        """How to re-enter this point of the call in backward."""
        owner, map, try_graph = self.owner, self._map, self._try_graph
        return None if self.sealed else lambda: EagerCall(owner, map, try_graph).active()
