"""A function mode that brings an op's operands to one device, for Python that was written for one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fxsplit._compat import dynamo
from fxsplit._compat import torch_private as private
from fxsplit.devices import backend_at
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import with_cleanup
from fxsplit.runtime.cpu_results import follow_to_cpu, is_kept_on_cpu
from fxsplit.runtime.eager.autocast import SharedAutocast
from fxsplit.runtime.eager.copies import Copies, overwrite, storage_of
from fxsplit.runtime.streaming.eager_weights import with_unloaded
from fxsplit.runtime.streaming.loader import Loader
from fxsplit.runtime.streaming.unloaded import Unloaded
from fxsplit.trees import tensors_in

T = TypeVar("T")

#: Functions that are meant to take tensors on different devices.
_ACROSS_DEVICES = {
    *(Tensor.to, Tensor.copy_, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.reshape_as),
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
#: Functions that return their operand itself if it already has the dtype and the device that they are given.
_CONVERSIONS = {"to", "type", "type_as", "as_tensor", "asarray", "cuda", "xpu"}
#: Functions that update running statistics without counting that as a write.
_UPDATE_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant"}
_IN_PLACE_OPERATORS = {
    "__set__",
    "__setitem__",
    *(f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()),
}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Colocate(TorchFunctionMode):
    """Runs each op on one device: that of the tensor that it writes, or else of its weight, or of the latest layer.

    Args:
        devices: Those of the model and its inputs. The unsplit model would have one device in their place.
        autocast: Given if the model is on both an accelerator and the CPU.
        loader: Given if some weights are streamed.
    """

    def __init__(
        self, devices: Collection[torch.device], autocast: SharedAutocast | None = None, loader: Loader | None = None
    ) -> None:
        super().__init__()
        self.devices, self.autocast, self.loader = devices, autocast, loader
        #: The device of the layer or weight that was used last.
        self.latest: torch.device | None = None
        self.copies = Copies()
        #: The tensors whose addresses have been taken, and which a kernel may write to unseen.
        self._addressed: list[Tensor] = []
        #: The custom autograd function that is running, and the devices of the addresses that it has taken.
        self.in_function: tuple[str, set[torch.device]] | None = None
        self._is_cpu_shared = len({device.type == "cpu" for device in devices}) == 2
        self._accelerator = next((device for device in devices if device.type != "cpu"), None)

    def run(self, action: Callable[[], T]) -> T:
        """Run ``action`` in this mode, and leave the thread's modes and current device as they were."""
        depth = private.function_mode_depth()
        current = self._accelerator and torch.accelerator.current_device_index()

        def enter() -> T:
            private.push_function_mode(self)
            return dynamo.bypassing(self._bypasses_compiler, action)

        def leave() -> None:
            while private.function_mode_depth() > depth:
                private.pop_function_mode()
            self.copies.clear()
            self._addressed.clear()
            if current is not None and current != torch.accelerator.current_device_index():
                torch.accelerator.set_device_index(current)

        return with_cleanup(enter, leave)

    def _bypasses_compiler(self, frame: FrameType, _: object) -> bool:
        """Compiled code could not move its operands, so it runs only where this mode is off."""
        return self in private.function_modes() and not dynamo.needs_dynamo(frame)

    def run_outside(self, action: Callable[[], T]) -> T:
        """Run ``action`` without this mode, if no other has been entered since."""
        if private.innermost_function_mode() is not self:
            return action()
        private.pop_function_mode()
        try:
            return action()
        finally:
            private.push_function_mode(self)

    def make_current(self, device: torch.device) -> None:
        """Kernels that bypass torch, such as Triton's, launch on the current device wherever their operands are."""
        if device.type != "cpu" and device in self.devices and device.index != torch.accelerator.current_device_index():
            torch.accelerator.set_device_index(device.index)

    def call_on(
        self,
        device: torch.device,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stays: Callable[[Tensor], bool] = lambda _: False,
    ) -> Any:
        """Call an op or a module with its tensor arguments on ``device``. Its writes reach the originals."""
        brought: dict[int, tuple[Tensor, Tensor]] = {}

        def bring(tensor: Tensor) -> Tensor:
            if tensor.device == device or stays(tensor):
                return tensor
            if id(tensor) not in brought:
                brought[id(tensor)] = tensor, self.copies.bring(tensor, device)
            return brought[id(tensor)][1]

        args, kwargs = _map(bring, args), {name: _map(bring, value) for name, value in kwargs.items()}
        before = [(private.version(copy), copy.grad_fn) for _, copy in brought.values()]
        self.make_current(device)
        result = self._call(function, args, kwargs)
        if not brought:
            return result
        returned = set(map(storage_of, tensors_in(result))) - {None}
        updates_statistics = _name(function) in _UPDATE_STATISTICS
        for (original, copy), (version, history) in zip(brought.values(), before, strict=True):
            if private.version(copy) != version or (updates_statistics and copy.dim() < 2 and not copy.requires_grad):
                differentiable = torch.is_grad_enabled() and copy.grad_fn is not history
                overwrite(original, copy, differentiable=differentiable)
                self.copies.spread_write(original, differentiable=differentiable)
            if storage_of(copy) in returned:
                self.copies.link(original, copy)
        return result

    def call_with_addresses(
        self,
        device: torch.device | None,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stays: Callable[[Tensor], bool] = lambda _: False,
    ) -> Any:
        """Call Python code, in this mode, that may pass addresses to kernels. What those write reaches every copy.

        With a ``device``, the tensor arguments are replaced as by ``x.to(device)``, which links each to its original.
        """
        if device is not None and backend_at(device).runs_python:
            plain = {id(each): each for each in (*args, *kwargs.values()) if type(each) is Tensor}
            moved = {key: each.to(device) for key, each in plain.items() if self._may_leave(each) and not stays(each)}
            args = tuple(moved.get(id(each), each) for each in args)
            kwargs = {name: moved.get(id(each), each) for name, each in kwargs.items()}
            self.make_current(device)
        earlier, call = len(self._addressed), functools.partial(function, *args, **kwargs)
        self.in_function = None
        result = call() if self.loader is None else self.loader.holding_addresses(call)
        self.in_function = None
        while len(self._addressed) > earlier:
            with private.without_function_modes():
                self.copies.spread_write(self._addressed.pop(), differentiable=False)
        return result

    def _may_leave(self, tensor: Tensor) -> bool:
        """The unsplit model too may keep scalars and indices on the host."""
        is_for_host = tensor.is_cpu and (_is_host_index(tensor) or not tensor.dim())
        return tensor.device in self.devices and not is_for_host and not private.is_transformed(tensor)

    def preferred_device(self, tensors: Sequence[Tensor]) -> torch.device | None:
        """Among the devices of ``tensors``: that of the latest layer, or else the first accelerator."""
        devices = [tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu]
        return self.latest if self.latest in devices else next((each for each in devices if each.type != "cpu"), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        func = private.really_called(func, sys._getframe(1))
        name, kwargs = _name(func), kwargs or {}
        if self.loader is not None:
            args, kwargs = with_unloaded(self.loader, func, args, kwargs)
        if name == "__get__" and func != _GET_DATA:
            result = func(*args)
        else:
            result = self._call_colocated(func, name, args, kwargs)
        return follow_to_cpu(func, args, kwargs, result, is_shared=self._is_cpu_shared)

    def _call_colocated(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = _tensors((*args, *kwargs.values()) if kwargs else args)
        if not tensors:
            return func(*args, **kwargs)
        if name == "data_ptr":
            return self._address(args[0])
        if name in _CONVERSIONS:
            return self._convert(func, args, kwargs, tensors[0])
        if name in ("__get__", "detach", "numpy"):
            return self._detach(func, args, kwargs, tensors[0])
        device = tensors[0].device
        if len(tensors) == 1 or all(tensor.device == device for tensor in tensors) or func in _ACROSS_DEVICES:
            self.make_current(device)
            return self._call(func, args, kwargs)
        is_foreach = name.startswith("_foreach_") and len(args[0]) > 1
        if is_foreach and not any(isinstance(arg, Tensor) and arg.dim() for arg in args):
            return self._call_for_each(func, args, kwargs)
        device = self._device_for(name, kwargs, tensors)
        # Lengths of packed sequences must stay on the CPU, and indices may.
        if any(map(_is_host_index, tensors)):
            try:
                return self.call_on(device, func, args, kwargs, _is_host_index)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except RuntimeError:
                pass
        return self.call_on(device, func, args, kwargs)

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``function`` where its operands are, and repeat its writes in the tensors that are linked to them."""
        copies, in_place = self.copies, _is_in_place(function, kwargs)
        only_reads = not (in_place or _is_module(function))
        if self.autocast is not None and only_reads and private.any_autocast_enabled():
            function = functools.partial(self.autocast.call, function)
        if not (in_place or copies.links):
            return function(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        before = [(private.version(tensor), tensor.grad_fn) for tensor in tensors]
        result = function(*args, **kwargs)
        for tensor, (version, history) in zip(tensors, before, strict=True):
            # Inference tensors do not count their writes, and a library's module may write to any argument.
            if private.version(tensor) != version or (version < 0 and not only_reads):
                copies.spread_write(tensor, differentiable=torch.is_grad_enabled() and tensor.grad_fn is not history)
        return result

    def _address(self, tensor: Tensor) -> int:
        if self.in_function and self._may_leave(tensor):
            name, devices = self.in_function
            devices.add(tensor.device)
            if len(devices) > 1:
                raise FxsplitError(
                    f"{name} takes the addresses of tensors on {' and '.join(sorted(map(str, devices)))}, which one "
                    "kernel cannot use. fxsplit moves its direct tensor arguments to one device if it is called as "
                    f"{name}.apply(...), and not through a saved reference to that method. Call it so, or use "
                    "keep_together for the module in which it gets those tensors."
                )
        self.copies.forget_copies_of([tensor])
        self._addressed += [tensor] if self.copies.links else ()
        return tensor.data_ptr()

    def _convert(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], source: Tensor) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self._convert(func, args, kwargs, source)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.device == source.device or result.dtype != source.dtype:
            return result
        others = [*args[1:], *kwargs.values()]
        # A move to "cpu" makes a copy in the unsplit model too.
        wants_copy = is_kept_on_cpu(source) or kwargs.get("copy")
        wants_copy = wants_copy or any(isinstance(each, str) and each == "cpu" for each in others)
        wants_copy = wants_copy or [each for each in args[1:] if isinstance(each, bool)][1:] == [True]
        is_rearranged = "memory_format" in kwargs and result.stride() != source.stride()
        if not (wants_copy or is_rearranged) and source.device in self.devices and result.device in self.devices:
            self.copies.link(source, result)
            if type(source) is type(result) is Tensor:
                result.__dict__ = source.__dict__
        return result

    def _detach(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], source: Tensor) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.copies.keep_link_for(result, source)
        else:
            self.copies.forget_copies_of([source])
        return result

    def _call_for_each(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One call for each position of a foreach op's lists, so that each runs where its own tensors are."""

        def at(index: int, value: Any) -> Any:
            return [value[index]] if isinstance(value, list | tuple) else value

        results = [
            self.__torch_function__(
                func, (), tuple(at(index, arg) for arg in args), {name: at(index, arg) for name, arg in kwargs.items()}
            )
            for index in range(len(args[0]))
        ]
        return results[0] and type(results[0])(result[0] for result in results)

    def _device_for(self, name: str, kwargs: dict[str, Any], tensors: list[Tensor]) -> torch.device:
        if written := _tensors([kwargs.get("out")]):
            return written[0].device
        # Indexing may return a view, through which the model may write.
        if name == "__getitem__" or _names_a_write(name):
            return tensors[0].device
        if weights := [tensor for tensor in tensors if isinstance(tensor, nn.Parameter | Unloaded)]:
            self.latest = max(weights, key=Tensor.numel).device
        return self.preferred_device(tensors) or tensors[0].device


def _name(function: Any) -> str:
    """Such as ``"add_"``, also for ``torch.ops.aten.add_.Tensor``."""
    return getattr(function, "__name__", "").partition(".")[0]


def _names_a_write(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _is_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    if isinstance(function, private.OpOverload):
        return private.schema(function).is_mutable
    return _names_a_write(_name(function)) or kwargs.get("out") is not None or kwargs.get("inplace") is True


def _is_module(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), nn.Module)


def _is_host_index(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_floating_point()


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        data, batch_sizes, *indices = value
        return PackedSequence(function(data), batch_sizes, *_map(function, indices))
    return type(value)(_map(function, each) for each in value) if type(value) in (list, tuple) else value


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += _tensors(value)
    return found
