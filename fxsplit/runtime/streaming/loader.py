"""Serves the streamed weights to one call of a model, and to the backward passes through its results."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import with_cleanup
from fxsplit.runtime.streaming.gradients import Homeward
from fxsplit.runtime.streaming.unloaded import Unloaded, with_memory
from fxsplit.runtime.streaming.window import Window
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import map_tensors, tensors_in

T = TypeVar("T")


@dataclass(frozen=True)
class Streamed:
    """The streamed weights of one placement.

    Attributes:
        devices: The device that uses each, in the order of the plan.
        orders: For each kind of pass, the order in which the latest one read the weights of each device.
    """

    devices: Mapping[Tensor, torch.device] = field(default_factory=dict)
    orders: dict[Hashable, dict[torch.device, list[Tensor]]] = field(default_factory=dict)

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where the ops that read ``tensor`` run."""
        return self.devices.get(tensor, tensor.device)

    def outline(self, tensor: Tensor) -> Tensor:
        """``tensor`` or, if it is streamed, one that only says where and what it is."""
        device = self.devices.get(tensor)
        return (
            tensor
            if device is None
            else Unloaded(cast(Any, None), torch.empty_like(tensor.data, device="meta"), device)
        )


class Loader:
    """Between its passes it holds nothing on the devices, so no change to a weight can be missed.

    Args:
        buffer_bytes: How much each device may hold of the streamed weights.
        module: What is called.
        kind: Calls of one module and kind are expected to read the weights in the same order.
    """

    def __init__(
        self, streamed: Streamed, buffer_bytes: Mapping[torch.device, int], module: torch.nn.Module, kind: Hashable
    ) -> None:
        self.streamed, self._buffer_bytes, self._module, self._kind = streamed, buffer_bytes, module, kind
        self._windows: dict[torch.device, Window] | None = None
        self._homeward = defaultdict[torch.device, Homeward](Homeward)
        self._lock = threading.RLock()

    def run(self, call: Callable[[], T]) -> T:
        """Make the call, as the forward pass."""

        def forward() -> T:
            self._begin(is_backward=False)
            result = call()
            if any(isinstance(each, Unloaded) for each in tensors_in(result)):
                result = map_tensors(with_memory, result)
            self._learn(is_backward=False)
            return result

        result = with_cleanup(forward, self._end)
        for tensor in tensors_in(result):
            # The pass must begin in the caller's backward, not in one that a pipeline or a checkpoint runs inside it.
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._begin_backward)
        return result

    def on_device(self, tensor: Tensor, *, is_pipelined: bool = False) -> Tensor:
        """What an op gets in place of ``tensor``: an unloaded tensor if it is streamed."""
        if (device := self.streamed.devices.get(tensor)) is None:
            return tensor
        if private.is_transforming():
            return transfer(tensor, device)
        source = _Weight(self, tensor, casts_are_kept=is_pipelined)
        make = functools.partial(Unloaded, source, torch.empty_like(tensor.data, device="meta"), device)
        if tensor.requires_grad and torch.is_grad_enabled():
            return self._homeward[device].linked(tensor, make)
        return make()

    def forget(self, weight: Tensor) -> None:
        """``weight`` has been given other values during a pass."""
        if self._windows is not None and weight in self.streamed.devices:
            self._windows[self.streamed.devices[weight]].forget(weight)

    def window(self, device: torch.device) -> Window | None:
        """None outside any pass, as when the model has kept a view of a weight and the user reads it later."""
        if self._windows is None and private.is_in_backward():
            self._begin_backward()
        return None if self._windows is None else self._windows[device]

    # ---- passes ----------------------------------------------------------------------------------

    def _begin(self, *, is_backward: bool) -> None:
        orders = self.streamed.orders.get((self._module, self._kind, is_backward)) or self._guess(is_backward)
        self._windows = {
            device: Window(device, size_bytes, orders.get(device, ()))
            for device, size_bytes in self._buffer_bytes.items()
        }
        for window in self._windows.values():
            window.fill()

    def _guess(self, is_backward: bool) -> dict[torch.device, list[Tensor]]:
        own, orders = set(self._module.parameters()), defaultdict(list)
        for weight, device in list(self.streamed.devices.items())[:: -1 if is_backward else 1]:
            if weight in own:
                orders[device].append(weight)
        return orders

    def _learn(self, *, is_backward: bool) -> None:
        seen = {device: window.seen for device, window in (self._windows or {}).items()}
        self.streamed.orders[self._module, self._kind, is_backward] = seen

    def _end(self) -> None:
        for window in (self._windows or {}).values():
            window.close()
        self._windows = None

    def _begin_backward(self, *_: Any) -> None:
        def finish() -> None:
            self._learn(is_backward=True)
            ending()

        with self._lock:
            if self._windows is None:
                # After an error, autograd drops its callbacks without calling them.
                ending = weakref.finalize(finish, self._end)
                private.after_backward(finish)
                self._begin(is_backward=True)


class _Weight:
    """The source of a streamed weight's unloaded tensors."""

    def __init__(self, loader: Loader, weight: Tensor, *, casts_are_kept: bool) -> None:
        self._loader, self._weight, self._device = loader, weight, loader.streamed.devices[weight]
        self._version, self.casts_are_kept = private.version(weight), casts_are_kept

    def take(self) -> Tensor:
        if private.version(self._weight) != self._version:
            raise FxsplitError(
                f"A streamed weight of shape {list(self._weight.shape)} has been modified by an inplace operation "
                "since the forward pass that used it. Call backward before the optimizer's step."
            )
        if (window := self._loader.window(self._device)) is not None:
            return window.take(self._weight)
        with contextlib.closing(Window(self._device, 0, ())) as window:
            return window.take(self._weight)

    def release(self) -> None:
        if (window := self._loader.window(self._device)) is not None:
            window.release(self._weight)

    def store(self, values: Tensor) -> None:
        self._weight.data.copy_(values)
