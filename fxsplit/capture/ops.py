"""What the recorder needs to know about an ATen op and its operands."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import OpOverload

aten = torch.ops.aten
#: What C++ calls to learn a fake tensor's device, several times for each op.
DEVICE = torch.ops.prim.device.default

_FACTORIES = {
    **dict.fromkeys([aten.new_zeros.default, aten.zeros_like.default], aten.zeros.default),
    **dict.fromkeys([aten.new_ones.default, aten.ones_like.default], aten.ones.default),
    **dict.fromkeys([aten.new_empty.default, aten.empty_like.default], aten.empty.memory_format),
    **dict.fromkeys([aten.new_full.default, aten.full_like.default], aten.full.default),
}
_SHAPED_AS = {
    aten.view_as.default: aten.view.default,
    aten.reshape_as.default: aten.reshape.default,
    aten.expand_as.default: aten.expand.default,
}
#: Besides views, factories and pointwise ops, those that accept any values.
_UNCHECKED = re.compile(
    r"linear|matmul|b?mm|addmm|baddbmm|einsum|conv.*|.*_norm|.*softmax|.*dropout|scaled_dot_product_attention|.*_like"
    r"|.*_pool[123]d|upsample_.*|sum|mean|var|std|a?max|a?min|argmax|argmin|any|all|cumsum|diff|sort|topk|cat|stack"
    r"|tri[lu]|where|masked_fill|fill|copy|_to_copy|repeat|flip|roll|pad|gelu|silu|rsub|__and__|__or__"
)
#: These raise an error for an integer divisor of 0.
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}


@functools.cache
def may_raise(op: OpOverload) -> bool:
    """Whether it may reject its operands for their values, as an index out of range or a singular matrix is."""
    name, overload = re.sub(r"(?<!_)_$", "", op.overloadpacket.__name__), op.__name__.partition(".")[2]
    if op.namespace != "aten" or name.startswith(("linalg", "_linalg")):
        return True
    if torch.Tag.pointwise in op.tags:
        return name in _DIVISIONS and (name != "div" or "mode" in overload)
    is_factory = not any("Tensor" in str(each.type) for each in private.schema(op).arguments)
    return not (op.is_view or is_factory or _UNCHECKED.fullmatch(name))


def by_size(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[OpOverload, tuple[Any, ...], dict[str, Any]]:
    """Drop operands of which only the size or dtype matters, so that nothing is sent just to be looked at."""
    if op in _SHAPED_AS:
        return _SHAPED_AS[op], (args[0], list(args[1].shape)), {}
    if op is aten.cat.default and (parts := [each for each in args[0] if not _is_placeholder(each)]):
        # A KV cache begins as an empty tensor, which affects nothing but the result's dtype.
        return op, (parts if len({each.dtype for each in args[0]}) == 1 else args[0], *args[1:]), kwargs
    if op is aten.type_as.default:
        return aten.to.dtype, (args[0], args[1].dtype), {}
    if op in _FACTORIES and (op.__name__.startswith("new_") or _gives_contiguous(args[0], kwargs)):
        like, *rest = args
        size = [] if op.__name__.startswith("new_") else [list(like.shape)]
        return _FACTORIES[op], (*size, *rest), {"dtype": kwargs.get("dtype") or like.dtype}
    return op, args, kwargs


def _gives_contiguous(like: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """``zeros_like`` and its kin keep the order of their operand's strides, unless they are given a format."""
    return torch.empty_like(like, memory_format=kwargs.get("memory_format") or torch.preserve_format).is_contiguous()


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether it is like ``torch.tensor([])``, which ``cat`` accepts beside tensors of any shape."""
    return tensor.dim() == 1 and type(tensor.shape[0]) is int and not tensor.shape[0] and not tensor.requires_grad


def keeps_steps(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether neighbours along the last dimension differ by as much in the result as in the only tensor operand."""
    return (
        op in (aten.detach.default, aten._to_copy.default)
        or (op is aten.add.Tensor and isinstance(args[1], int | torch.SymInt))
        or (op is aten.unsqueeze.default and args[1] == 0)
        or (op is aten.expand.default and args[1][-1] == -1)
    )


@functools.cache
def may_write(op: OpOverload) -> bool:
    return private.schema(op).is_mutable or any(each.name == "running_mean" for each in private.schema(op).arguments)


@functools.cache
def takes_device(op: OpOverload) -> bool:
    return any(each.name == "device" and each.kwarg_only for each in private.schema(op).arguments)


def sharing_memory(inputs: Sequence[torch.Tensor], result: Any) -> list[torch.Tensor]:
    """Those of ``inputs`` that have the storage of a tensor in ``result``."""
    storages = {private.storage_id(each) for each in tensors_of(result) if each.layout == torch.strided}
    return [each for each in inputs if each.layout == torch.strided and private.storage_id(each) in storages]


def written_by(op: OpOverload, named: dict[str, Any]) -> list[torch.Tensor]:
    names = [each.name for each in private.schema(op).arguments if each.alias_info and each.alias_info.is_write]
    # The norms update their running statistics without declaring it.
    if named.get("training") or named.get("use_input_stats"):
        names += [name for name in ("running_mean", "running_var") if name in named and name not in names]
    return tensors_of([named[name] for name in names])


@functools.cache
def returns_alias(op: OpOverload) -> bool:
    return any(each.alias_info for each in private.schema(op).returns)


@functools.cache
def is_substantial(op: OpOverload) -> bool:
    """Whether it is more than a view, a dropout or elementwise work, so that how it is put together matters."""
    return not (returns_alias(op) or torch.Tag.pointwise in op.tags or "dropout" in op.__name__)


def may_autocast(op: OpOverload, device_type: str) -> bool:
    return is_substantial(op) and private.autocasts_inside(op, device_type)


def map_operands(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_operands(function, item) for item in value])
    if type(value) is dict:
        return {name: map_operands(function, item) for name, item in value.items()}
    return value


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    for item in value if type(value) in (tuple, list) else value.values() if type(value) is dict else ():
        if type(item) in (tuple, list, dict):
            found += tensors_of(item)
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found
