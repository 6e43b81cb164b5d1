"""A function mode that brings an op's operands to one device, for Python that was written for one."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxsplit import torch_private as private
from fxsplit.runtime.transfers import transfer

#: Functions that are meant to take tensors on different devices.
_ACROSS_DEVICES = {
    *(Tensor.to, Tensor.copy_, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.reshape_as),
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = {
    "__set__",
    "__setitem__",
    *(f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor".split()),
}


class Colocate(TorchFunctionMode):
    """An op runs where it writes; or else where its weight is; or else where the model has got to."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: torch.device | None = None
        self._copies: dict[tuple[int, torch.device, bool], tuple[weakref.ref[Tensor], int, int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            # Most calls are methods and properties of a single tensor.
            if len(args) == 1 and isinstance(args[0], Tensor):
                # A write through .data leaves no trace in the version, by which copies are known to be fresh.
                if func == _GET_DATA:
                    self._copies.clear()
                return func(*args)
            kwargs = {}
        tensors = _tensors((*args, *kwargs.values()))
        if len({tensor.device for tensor in tensors}) < 2 or func in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        return self._call_across(func, args, kwargs, tensors)

    def bring(self, tensor: Tensor, device: torch.device) -> Tensor:
        """``tensor`` on ``device``. A mask or a residual that many ops read is copied once."""
        if tensor.device == device:
            return tensor
        key, version = (id(tensor), device, torch.is_grad_enabled() and tensor.requires_grad), private.version(tensor)
        if version < 0 or torch.is_inference_mode_enabled():
            return transfer(tensor, device)
        known = self._copies.get(key)
        if known is None or known[1:3] != (version, private.version(known[3])):
            copy, copies = transfer(tensor, device), self._copies
            known = self._copies[key] = (
                weakref.ref(tensor, lambda _: copies.pop(key, None)),
                version,
                private.version(copy),
                copy,
            )
        return known[3]

    def __exit__(self, *exception: Any) -> None:
        self._copies.clear()
        super().__exit__(*exception)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Run without this mode, if no other has been entered since."""
        if private.innermost_function_mode() is not self:
            yield
            return
        private.pop_function_mode()
        try:
            yield
        finally:
            private.push_function_mode(self)

    def _call_across(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        device = self._device_for(func, args, kwargs, tensors)
        # Lengths of packed sequences must stay on the CPU, and indices may.
        if any(tensor.is_cpu and not tensor.is_floating_point() for tensor in tensors):
            with contextlib.suppress(RuntimeError):
                return self._call_on(
                    device, func, args, kwargs, lambda each: each.is_cpu and not each.is_floating_point()
                )
        return self._call_on(device, func, args, kwargs, lambda _: False)

    def _call_on(
        self,
        device: torch.device,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stays: Callable[[Tensor], bool],
    ) -> Any:
        def place(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(place, value))
            return self.bring(value, device) if isinstance(value, Tensor) and not stays(value) else value

        return func(*map(place, args), **{name: place(value) for name, value in kwargs.items()})

    def _device_for(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> torch.device:
        name = getattr(func, "__name__", "")
        if written := _tensors([kwargs.get("out")]):
            return written[0].device
        # Indexing may return a view, through which the model may write.
        if name in _IN_PLACE_OPERATORS or name == "__getitem__" or (name.endswith("_") and not name.endswith("__")):
            return tensors[0].device
        if name in ("batch_norm", "instance_norm"):
            return tensors[1].device
        if weights := [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]:
            self.latest = max(weights, key=Tensor.numel).device
        devices = [tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu]
        return (
            self.latest
            if self.latest in devices
            else next((each for each in devices if each.type != "cpu"), tensors[0].device)
        )


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += _tensors(value)
    return found
