"""Ops, modes, dispatch keys and autocast."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fxsplit._compat.features import Feature, find

CALLS = Feature("run a split model")
#: Checked before each trace. Without it, models are placed by the sizes of their weights and run eagerly.
GRAPHS = Feature("trace a model")

if TYPE_CHECKING:
    import torch.utils._pytree as pytree
    from torch._ops import OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    pytree = CALLS.needs("torch.utils._pytree:")
    OpOverload = CALLS.needs("torch._ops:OpOverload")
    TorchDispatchMode = CALLS.needs("torch.utils._python_dispatch:TorchDispatchMode")

# ---- modes -------------------------------------------------------------------------------------

push_function_mode = CALLS.needs("torch._C:_push_on_torch_function_stack")
pop_function_mode = CALLS.needs("torch._C:_pop_torch_function_stack")
function_mode_depth = CALLS.needs("torch._C:_len_torch_function_stack")
_function_mode_at = CALLS.needs("torch._C:_get_function_stack_at")
without_function_modes = GRAPHS.needs("torch._C:DisableTorchFunction")
without_function_subclasses = CALLS.needs("torch._C:DisableTorchFunctionSubclass")
#: Unlike entering a dispatch mode, these set no flag that other threads see.
push_dispatch_mode = GRAPHS.needs("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = functools.partial(GRAPHS.needs("torch._C:_pop_torch_dispatch_stack"), None)
dispatch_mode_depth = CALLS.needs("torch._C:_len_torch_dispatch_stack")
_dispatch_mode_at = GRAPHS.needs("torch._C:_get_dispatch_stack_at")
_without_dispatch_modes = GRAPHS.needs("torch.utils._python_dispatch:_disable_current_modes")


def function_modes() -> list[Any]:
    return [_function_mode_at(index) for index in range(function_mode_depth())]


def innermost_function_mode() -> Any:
    depth = function_mode_depth()
    return _function_mode_at(depth - 1) if depth else None


def innermost_dispatch_mode() -> Any:
    depth = dispatch_mode_depth()
    return _dispatch_mode_at(depth - 1) if depth else None


@contextlib.contextmanager
def without_any_mode() -> Iterator[None]:
    with without_function_modes(), _without_dispatch_modes():
        yield


# ---- dispatch keys -----------------------------------------------------------------------------

_KeySet = GRAPHS.needs("torch._C:DispatchKeySet")
_AUTOGRAD_KEYS = [
    GRAPHS.needs(f"torch._C:DispatchKey.{key}") for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
]
_excluding = GRAPHS.needs("torch._C:_ExcludeDispatchKeyGuard")
_forcing = GRAPHS.needs("torch._C:_ForceDispatchKeyGuard")
_included_keys = GRAPHS.needs("torch._C:_dispatch_tls_local_include_set")
_excluded_keys = GRAPHS.needs("torch._C:_dispatch_tls_local_exclude_set")
_has_own_kernel = GRAPHS.needs("torch._C:_dispatch_has_kernel_for_dispatch_key")
_has_any_kernel = GRAPHS.needs("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")
_key_for_device = GRAPHS.needs("torch._C:_dispatch_key_for_device")


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Let a dispatch mode see ops such as ``linear`` whole, before autograd decomposes them."""
    return _excluding(functools.reduce(_KeySet.__or__, map(_KeySet, _AUTOGRAD_KEYS)))


def remember_dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a context that dispatches as this thread does now."""
    return functools.partial(_forcing, _included_keys(), _excluded_keys())


@functools.cache
def autocasts_inside(op: OpOverload, device_type: str) -> bool:
    """Whether autocast passes over ``op`` itself, but may still act on the ops that it is made of."""
    has_own = functools.partial(_has_own_kernel, op.name())
    return has_own("CompositeImplicitAutograd") and not has_own(f"Autocast{_key_for_device(device_type)}")


@functools.cache
def has_kernel(op: OpOverload, device_type: str) -> bool:
    """Whether the dispatcher has something to run for ``op`` on such a device. That may still refuse a dtype."""
    return _has_any_kernel(op.name(), _key_for_device(device_type))


# ---- ops ---------------------------------------------------------------------------------------

#: Unlike ``F.linear``, no library replaces it.
aten_linear = find("torch._C:_nn.linear", otherwise=torch.ops.aten.linear.default)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among a call's arguments that ``op`` changes."""
    written = [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_arguments(op)]
    leaves = (leaf for each in written for leaf in (each if isinstance(each, list | tuple) else [each]))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@functools.cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(schema(op).arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


# ---- autocast ----------------------------------------------------------------------------------


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", *([accelerator.type] if accelerator and torch.amp.is_autocast_available(accelerator.type) else [])]


def _any_autocast_enabled() -> bool:
    return any(map(torch.is_autocast_enabled, _device_types()))


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with autocast_restored():
        for kind in _device_types():
            torch.set_autocast_enabled(kind, False)
        yield


any_autocast_enabled = find("torch._C:_is_any_autocast_enabled", otherwise=_any_autocast_enabled)
without_autocast = find("torch._C:_DisableAutocast", otherwise=_without_autocast)


def autocast_state() -> list[torch.dtype | None]:
    """Autocast's dtype on the CPU and on the accelerator, or None where it is off. Empty if it is off everywhere."""
    if not any_autocast_enabled():
        return []
    return [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _device_types()]


@contextlib.contextmanager
def autocast_restored() -> Iterator[None]:
    before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _device_types()]
    try:
        yield
    finally:
        for kind, enabled, dtype in before:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
