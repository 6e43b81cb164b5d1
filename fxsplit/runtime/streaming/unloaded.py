"""A tensor on a device that has no memory there. Its values are loaded for each op that reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import pytree

aten = torch.ops.aten


class Source(Protocol):
    """Where the values of an unloaded tensor and of its views come from."""

    #: Whether casts are kept even without autograd, as a pipeline keeps them for its later micro-batches.
    casts_are_kept: bool

    def take(self) -> Tensor:
        """The values, on the device and ready for its current stream."""

    def release(self) -> None:
        """Called when the op that took the values has been issued."""

    def store(self, values: Tensor) -> None:
        """Called when that op has changed the values."""

    def hold(self) -> Tensor:
        """The values, which then stay at their address for a kernel that torch does not see."""


class Unloaded(Tensor):
    """A streamed weight as ops see it. Its views and casts are unloaded too, so autograd keeps none on the device.

    Args:
        outline: A meta tensor with its dtype and layout.
        view: Makes its values from those of ``source``.
    """

    __torch_function__ = private.no_torch_function

    def __new__(cls, source: Source, outline: Tensor, device: torch.device, view: Any = None) -> Unloaded:
        return private.hollow_like(cls, outline, device)

    def __init__(
        self, source: Source, outline: Tensor, device: torch.device, view: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._source, self._outline, self._view = source, outline, view or (lambda whole: whole)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is aten.record_stream.default:
            return None
        if args and isinstance(args[0], cls) and (result := args[0]._without_values(op, args[1:], kwargs)) is not None:
            return result
        taken: dict[Source, Tensor] = {}

        def values(tensor: Unloaded) -> Tensor:
            if tensor._source not in taken:
                taken[tensor._source] = tensor._source.take()
            return tensor._view(taken[tensor._source])

        loaded_args, loaded_kwargs = pytree.tree_map_only(cls, values, (args, kwargs))
        result = op(*loaded_args, **loaded_kwargs)
        for source in {each._source for each in private.written_by(op, args, kwargs) if isinstance(each, cls)}:
            source.store(taken[source])
        # Nothing here may hold the values while the next ones are loaded.
        del loaded_args, loaded_kwargs
        while taken:
            taken.popitem()[0].release()
        return result

    def _without_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result of an op on this tensor that needs no values, or else None."""
        is_cast = op is aten._to_copy.default and kwargs.get("device") in (None, self.device)
        if is_cast and (torch.is_grad_enabled() or self._source.casts_are_kept):
            cast = _Cast(self, kwargs)
            return self._derived(cast, op(self._outline, **kwargs | {"device": self._outline.device}), None)
        changes_layout = torch.Tag.inplace_view in op.tags
        if not (op.is_view or changes_layout):
            return None
        # Inference mode shows ops such as ``reshape`` whole, which may or may not make a view.
        if (result := op.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        view = self._view
        if changes_layout:
            self._outline = op(self._outline.detach(), *args, **kwargs)
            self._view = lambda whole: op(view(whole).detach(), *args, **kwargs)
            with private.without_python_dispatch():
                return op(self, *args, **kwargs)
        outline = op(self._outline, *args, **kwargs)
        if isinstance(outline, Tensor):
            return self._derived(self._source, outline, lambda whole: op(view(whole), *args, **kwargs))
        return [
            self._derived(self._source, part, lambda whole, at=at: op(view(whole), *args, **kwargs)[at])
            for at, part in enumerate(outline)
        ]

    def _derived(self, source: Source, outline: Tensor, view: Any) -> Unloaded:
        with torch.inference_mode(self.is_inference()):
            return Unloaded(source, outline, self.device, view)

    # ---- what needs memory, and does not pass through the dispatcher -----------------------------

    def data_ptr(self) -> int:
        """The address of a loaded copy, for kernels that bypass torch, such as Triton's."""
        # The eager executor's function mode would put an unloaded tensor in place of the weight that is being loaded.
        with private.without_function_modes():
            return self._view(self._source.hold()).data_ptr()

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class _Cast:
    """Autocast's copy of a weight, which is made again for backward, unless it was written to or addressed."""

    def __init__(self, original: Unloaded, kwargs: dict[str, Any]) -> None:
        self._source, self._view, self._kwargs = original._source, original._view, kwargs
        self.casts_are_kept = self._source.casts_are_kept
        self._kept: Tensor | None = None

    def take(self) -> Tensor:
        if self._kept is not None:
            return self._kept
        values = aten._to_copy.default(self._view(self._source.take()), **self._kwargs)
        self._source.release()
        return values

    def release(self) -> None:
        pass

    def store(self, values: Tensor) -> None:
        self._kept = values

    def hold(self) -> Tensor:
        self._kept = self.take()
        return self._kept


def with_memory(tensor: Tensor) -> Tensor:
    """``tensor``, or an ordinary copy of it if it is unloaded."""
    return tensor.clone() if isinstance(tensor, Unloaded) else tensor
