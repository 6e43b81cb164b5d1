"""Serves the streamed weights to one call of a model, and to the backward passes through its results."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.integrations.quantized import inner_tensors, map_inner_tensors
from fxsplit.interrupts import with_cleanup
from fxsplit.runtime.streaming.gradients import GradientSender
from fxsplit.runtime.streaming.unloaded import Unloaded, with_memory
from fxsplit.runtime.streaming.window import LoadWindow
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import map_tensors, tensors_in

T = TypeVar("T")
#: For each device, the weights that one pass reads, in order.
Order = Mapping[torch.device, list[Tensor]]


@dataclass(frozen=True)
class Streamed:
    """The streamed weights of one placement.

    Attributes:
        devices: The device that uses each, in the order of the plan.
    """

    devices: Mapping[Tensor, torch.device] = field(default_factory=dict)
    _eager: dict[torch.nn.Module, list[Order]] = field(default_factory=dict)

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where the ops that read ``tensor`` run."""
        return self.devices.get(tensor, tensor.device)

    def outline(self, tensor: Tensor) -> Tensor:
        """``tensor`` or, if it is streamed, a tensor without values that has its layout and the device that uses it."""
        if (device := self.devices.get(tensor)) is None:
            return tensor
        return map_inner_tensors(lambda inner: Unloaded(cast(Any, None), _on_meta(inner), device), tensor)

    def order(self, reads: Iterable[Tensor]) -> Order:
        """The streamed weights among ``reads``, by device."""
        order = defaultdict[torch.device, list[Tensor]](list)
        for weight in filter(self.devices.__contains__, reads):
            order[self.devices[weight]] += inner_tensors(weight)
        return order

    def eager_orders(self, module: torch.nn.Module) -> list[Order]:
        """The orders that eager calls of ``module`` share. They start as the plan's, and its reverse for backward."""
        if module not in self._eager:
            own = list(filter(set(module.parameters()).__contains__, self.devices))
            self._eager[module] = [self.order(own), self.order(reversed(own))]
        return self._eager[module]


class Loader:
    """Loads weights during a forward or backward pass. It keeps no copy between passes, so none can go stale.

    Args:
        buffer_bytes: How much each device may hold of the streamed weights.
        orders: What to expect of the forward pass and of the backward pass. Each pass leaves its real order there.
    """

    def __init__(self, streamed: Streamed, buffer_bytes: Mapping[torch.device, int], orders: list[Order]) -> None:
        self.streamed, self._buffer_bytes, self._orders = streamed, buffer_bytes, orders
        self._windows: dict[torch.device, LoadWindow] | None = None
        self._senders = defaultdict[torch.device, GradientSender](GradientSender)
        self._lock = threading.RLock()
        #: For each thread, the loaded copies whose addresses it has handed out, by weight.
        self.held = defaultdict[int, dict[Tensor, Tensor]](dict)

    def run(self, call: Callable[[], T]) -> T:
        """Make the call, as the forward pass."""

        def forward() -> T:
            self._begin(is_backward=False)
            result = call()
            if any(isinstance(each, Unloaded) for each in tensors_in(result)):
                result = map_tensors(with_memory, result)
            self._note_order(is_backward=False)
            return result

        result = with_cleanup(forward, self._end)
        for tensor in tensors_in(result):
            # Tie the backward pass to the caller's backward(). A pipeline or a checkpoint nests shorter ones in it.
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._begin_backward)
        return result

    def on_device(self, tensor: Tensor, *, is_pipelined: bool = False) -> Tensor:
        """What an op gets in place of ``tensor``: an unloaded tensor if it is streamed."""
        if (device := self.streamed.devices.get(tensor)) is None:
            return tensor
        if private.is_transforming():
            return transfer(tensor, device)

        def unloaded(inner: Tensor) -> Tensor:
            return Unloaded(_Weight(self, inner, device, casts_are_kept=is_pipelined), _on_meta(inner), device)

        # A wrapper subclass is rebuilt around unloaded tensors, so that its own code still runs each op.
        make = functools.partial(map_inner_tensors, unloaded, tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            return self._senders[device].linked(tensor, make)
        return make()

    def holding_addresses(self, action: Callable[[], T]) -> T:
        """Run ``action``, a layer or a custom function. The addresses that it gets stay valid until it returns."""
        held = self.held[threading.get_ident()]
        earlier = len(held)
        try:
            return action()
        finally:
            # Its kernels have been launched, and the allocator reuses memory in the stream's order.
            while len(held) > earlier:
                self._save_changes(*held.popitem())

    def _save_changes(self, weight: Tensor, loaded: Tensor) -> None:
        """Only the values can show whether a kernel has written to ``loaded``."""
        with private.without_function_modes(), private.without_python_dispatch():
            if not torch.equal(values := loaded.cpu(), weight.data):
                weight.data.copy_(values)
                if window := self.window(loaded.device):
                    window.forget(weight)

    def forget(self, weight: Tensor) -> None:
        """Drop the loaded copies of ``weight``, which has been given other values during a pass."""
        self.held[threading.get_ident()].pop(weight, None)
        if self._windows is not None and weight in self.streamed.devices:
            self._windows[self.streamed.devices[weight]].forget(weight)

    def window(self, device: torch.device) -> LoadWindow | None:
        """None outside any pass, as when the model has kept a view of a weight and the user reads it later."""
        if self._windows is None and private.is_in_backward():
            self._begin_backward()
        return None if self._windows is None else self._windows[device]

    # ---- passes ----------------------------------------------------------------------------------

    def _begin(self, *, is_backward: bool) -> None:
        self._windows = {
            device: LoadWindow(device, size_bytes, self._orders[is_backward].get(device, ()))
            for device, size_bytes in self._buffer_bytes.items()
        }
        for window in self._windows.values():
            window.fill()

    def _note_order(self, *, is_backward: bool) -> None:
        self._orders[is_backward] = {device: window.seen for device, window in (self._windows or {}).items()}

    def _end(self) -> None:
        for window in (self._windows or {}).values():
            window.close()
        self._windows = None
        self.held.clear()

    def _begin_backward(self, *_: Any) -> None:
        def finish() -> None:
            self._note_order(is_backward=True)
            ending()

        with self._lock:
            if self._windows is None:
                # After an error, autograd drops its callbacks without calling them.
                ending = weakref.finalize(finish, self._end)
                private.after_backward(finish)
                self._begin(is_backward=True)


class _Weight:
    """The source of a streamed weight's unloaded tensors."""

    def __init__(self, loader: Loader, weight: Tensor, device: torch.device, *, casts_are_kept: bool) -> None:
        self._loader, self._weight, self._device = loader, weight, device
        self._version, self.casts_are_kept = private.version(weight), casts_are_kept

    def take(self) -> Tensor:
        if private.version(self._weight) != self._version:
            raise FxsplitError(
                f"A streamed weight of shape {list(self._weight.shape)} has been modified by an inplace operation "
                "since the forward pass that used it. Call backward before the optimizer's step."
            )
        if (held := self._loader.held[threading.get_ident()].get(self._weight)) is not None:
            return held
        if (window := self._loader.window(self._device)) is not None:
            return window.take(self._weight)
        with contextlib.closing(LoadWindow(self._device, 0, ())) as window:
            return window.take(self._weight)

    def release(self) -> None:
        if (window := self._loader.window(self._device)) is not None:
            window.release(self._weight)

    def store(self, values: Tensor) -> None:
        self._weight.data.copy_(values)

    def hold(self) -> Tensor:
        values = self._loader.held[threading.get_ident()][self._weight] = self.take()
        self.release()
        return values


def _on_meta(weight: Tensor) -> Tensor:
    with private.without_python_dispatch():
        return torch.empty_like(weight.data, device="meta")
