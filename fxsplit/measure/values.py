"""Made-up values for an op's operands, on which it cannot fail and takes its usual time.

On a GPU, one index out of range is a device-side assert, after which the process cannot use the GPU again. So an op
with integer or boolean operands is run only if it is known what they mean. Any other's time is estimated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit.measure.cases import Case

aten = torch.ops.aten

#: How many values are drawn. A tensor repeats them, and since the count is prime, its rows differ.
_PERIOD = 65521


def _along(named: dict[str, Any]) -> int:
    return named["self"].shape[named["dim"]] if named["self"].shape and named["dim"] is not None else 1


def _indexed(named: dict[str, Any]) -> int:
    pairs = [(size, index) for size, index in zip(named["self"].shape, named["indices"], strict=False) if index]
    is_masked = any(index.dtype in (torch.bool, torch.uint8) for _, index in pairs)
    return 0 if is_masked else min((size for size, _ in pairs), default=0)


def _classes(named: dict[str, Any]) -> int:
    return named["self"].shape[:2][-1]


#: For ops that take indices: how many there are to choose from, given the op's arguments by name.
_INDEX_BOUNDS: dict[Any, Callable[[dict[str, Any]], int]] = {
    aten.embedding: lambda named: named["weight"].shape[0],
    **dict.fromkeys([aten.index, aten.index_put], _indexed),
    **dict.fromkeys([aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd], _classes),
    **dict.fromkeys([aten.index_select, aten.index_add, aten.index_copy, aten.gather, aten.take_along_dim], _along),
    **dict.fromkeys([aten.scatter, aten.scatter_add, aten.scatter_reduce], _along),
}
#: Ops that are safe on any integer or boolean values, as pointwise ops and views are.
_UNCHECKED = {aten.scaled_dot_product_attention, aten.masked_fill, aten.where, aten.cat, aten._to_copy}


def can_make_up(case: Case) -> bool:
    if "assert" in case.key:
        return False
    return (
        case.is_expert_product
        or bool(_integers(case))
        or all(_is_continuous(operand.dtype) for operand in case.operands)
    )


def made_up(case: Case, device: torch.device) -> list[torch.Tensor]:
    """The operands of a case for which ``can_make_up`` holds. No shared generator is used."""
    if case.is_expert_product:
        rows, weights, ends = case.operands
        evenly = torch.arange(1, ends.shape[0] + 1, device="cpu") * rows.shape[0] // ends.shape[0]
        numbers = [each.make(device, _values(each.dtype, range(0))) for each in (rows, weights)]
        return [*numbers, ends.make(device, evenly)]
    return [operand.make(device, _values(operand.dtype, _integers(case))) for operand in case.operands]


def _integers(case: Case) -> range:
    """The values that the op's integer operands may all take."""
    op = case.target
    # The stand-ins for quantized layers ignore such operands.
    if not isinstance(op, private.OpOverload):
        return range(1)
    if op.overloadpacket in _INDEX_BOUNDS:
        narrowest = min((torch.iinfo(each.dtype).max for each in case.operands if _is_integer(each.dtype)), default=1)
        return range(min(_INDEX_BOUNDS[op.overloadpacket](case.arguments), narrowest))
    is_view = any(each.alias_info and not each.alias_info.is_write for each in private.schema(op).returns)
    is_harmless = is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _UNCHECKED
    # One is also a valid divisor.
    return range(1, 2) if is_harmless and op.namespace == "aten" else range(0)


def _is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_integer(dtype: torch.dtype) -> bool:
    return not _is_continuous(dtype) and dtype != torch.bool


@functools.lru_cache(maxsize=16)
def _values(dtype: torch.dtype, integers: range) -> torch.Tensor:
    """Equal indices would be the slowest case of an indexing op's backward, and equal numbers the fastest of a sort."""
    generator = torch.Generator().manual_seed(0)
    if _is_continuous(dtype):
        # These are valid probabilities, and have a logarithm and a reciprocal.
        return (0.25 + 0.5 * torch.rand(_PERIOD, generator=generator, device="cpu")).to(dtype)
    if dtype == torch.bool:
        return torch.ones(_PERIOD, dtype=dtype, device="cpu")
    return torch.randint(integers.start, integers.stop, [_PERIOD], generator=generator, device="cpu").to(dtype)
