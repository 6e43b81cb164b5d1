"""The eager executor: the user's own Python, with tensors moved to where the plan put the weights.

``EagerCall.run`` turns on a function mode, which moves each op's operands, and runs the model's ``forward``. Every
submodule that this calls comes back to ``run_module``, and takes one of three routes:

    it spans devices, and has a graph        the graph runs, with its pipeline
    it is library code on one device         its arguments move there, and it runs without the mode
    anything else                            it runs under the mode
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.interrupts import with_cleanup, with_patches
from fxsplit.runtime.draws import drawing_from, following, replayable_state
from fxsplit.runtime.eager.autocast import Setting, SharedAutocast
from fxsplit.runtime.eager.autograd_patches import PATCHES, RUNNING, Resume
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.runtime.eager.user_objects import ResultMover
from fxsplit.runtime.eager.whereabouts import ModelMap
from fxsplit.runtime.streaming.loader import Loader

T = TypeVar("T")

#: Tries to run a call as a graph, and returns its result in a tuple if it did.
TryGraph = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], tuple[Any] | None]


def current_call(owner: object) -> EagerCall | None:
    call = RUNNING.call
    return call if isinstance(call, EagerCall) and call.owner is owner else None


class EagerCall:
    """One call from outside, during which the model's submodules report to ``run_module``.

    Args:
        home: The device of the call's inputs, and so of its results.
    """

    def __init__(
        self, owner: object, map: ModelMap, try_graph: TryGraph | None, home: torch.device | None, loader: Loader | None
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
        autocast = self._mode.autocast
        setting = (autocast.dtype, autocast.dtype) if autocast else None
        mover = ResultMover(self._home, self._map.devices, self._map.holders, module, (args, kwargs))
        with following(self._home, self.accelerators):
            results = self._as_current(setting, functools.partial(self._run_python, module, function, args, kwargs))
        return mover.bring(results)

    def run_module(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a submodule that the model's Python has called: as a graph if it spans devices and has one."""
        integrations.drop_repeated_hooks(module)
        where = self._map.whereabouts.get(module)
        if where is not None and (where.spans or where.needs_graph) and self._try_graph is not None:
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

    def begin_function(self, function: type) -> None:
        """A custom function's forward or backward is about to run, even if ``apply_function`` has not seen it."""
        self._mode.in_function = function.__name__, set()

    def resumer(self, *, repeats_forward: bool) -> Resume | None:
        """A function with which backward runs code as if at the present point of the call; None if it need not."""
        if self.sealed:
            return None
        origin = self.owner, self._map, self._try_graph, self._home, self._mode.loader
        autocast = self._mode.autocast if repeats_forward else None
        setting, links = autocast.setting() if autocast else None, self._mode.copies.lasting_links()
        # A checkpoint restores the generators of its arguments' devices only, and its dropout may be elsewhere.
        states = {device: replayable_state(device) for device in self.accelerators} if repeats_forward else {}

        def resume(action: Callable[[], Any], same_draws: bool) -> Any:
            call = EagerCall(*origin)
            call._mode.autocast = autocast or call._mode.autocast
            for original, weak in links:
                if (copy := weak()) is not None:
                    call._mode.copies.link(original, copy)
            run = functools.partial(call._mode.call_with_addresses, None, action, (), {})
            with drawing_from(states if same_draws else {}):
                return call._as_current(setting, run)

        return resume

    def _as_current(self, setting: Setting | None, action: Callable[[], T]) -> T:
        """Run ``action`` as this thread's eager call. Whatever happens, even Ctrl-C, leave the thread as it was."""
        outer, autocast = RUNNING.call, self._mode.autocast
        run = functools.partial(with_patches, PATCHES, functools.partial(self._mode.run, action))

        def enter_and_run() -> T:
            RUNNING.call = self
            return autocast.run(setting or autocast.setting(), run) if autocast else run()

        return with_cleanup(enter_and_run, functools.partial(setattr, RUNNING, "call", outer))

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
