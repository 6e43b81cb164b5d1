"""A tensor's storage and identity, tensors without memory, and devices' state."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit._compat.features import Feature, find
from fxsplit._compat.torch_private.dispatcher import CALLS

STREAMING = Feature("stream weights, or to use another machine")
_SWAPPING = Feature("load weights=, or to move views, subclasses and remote weights")

has_storage = CALLS.needs("torch._C:_has_storage")
copy_on_write = find("torch:_lazy_clone", otherwise=torch.clone)
no_torch_function = STREAMING.needs("torch._C:_disabled_torch_function_impl")
without_python_dispatch = STREAMING.needs("torch._C:_DisableTorchDispatch")
_make_wrapper = STREAMING.needs("torch:Tensor._make_wrapper_subclass")
_swap = _SWAPPING.needs("torch._C:_swap_tensor_impl")
#: Select a device by its index. Unlike ``set_device_index``, this creates no CUDA context on a GPU that has none.
return_to_device = find("torch._C:_accelerator_maybeExchangeDevice", otherwise=torch.accelerator.set_device_index)
_default_generator = find("torch._C:_accelerator_getDefaultGenerator", otherwise=lambda _: torch.default_generator)
_storage_use_count = find("torch._C:_storage_Use_Count", otherwise=lambda _: sys.maxsize)
#: The attribute by which an instance of a tensor subclass counts as an ``nn.Parameter``.
PARAMETER_MARK = "_is_param"


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """At least as many as use the storage of ``tensor``. The storage's Python object is one more user."""
    storage = tensor.untyped_storage()
    return _storage_use_count(storage._cdata) - 1


def version(tensor: torch.Tensor) -> int:
    """A count of the writes to ``tensor``. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def hollow_tensor(
    kind: Any, shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None, device: torch.device
) -> Any:
    """A tensor without memory, whose ops go to ``kind.__torch_dispatch__``."""
    return _make_wrapper(kind, shape, stride, dtype=dtype, device=device)


def hollow_like(kind: Any, outline: torch.Tensor, device: torch.device) -> Any:
    """Likewise, with the dtype and the whole layout of ``outline``."""
    layout = outline.shape, outline.stride(), outline.storage_offset()
    return _make_wrapper(kind, *layout, dtype=outline.dtype, device=device)


def swap_contents(tensor: torch.Tensor, other: torch.Tensor, kind: type[torch.Tensor]) -> None:
    """``torch.utils.swap_tensors`` that keeps ``tensor``'s attributes and hooks, and allows references to it."""
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    _SWAPPING.check()
    tensor.__class__, other.__class__ = kind, type(tensor)
    _swap(tensor, other)
    for name, table in hooks.items():
        if table is not None:
            setattr(tensor, name, table)


def new_generator(device: torch.device) -> torch.Generator:
    """A generator that nothing else draws from. Not every backend can make one, but each can copy its default one."""
    try:
        return torch.Generator(device)
    except NotImplementedError:
        return _default_generator(device.index).clone_state()
