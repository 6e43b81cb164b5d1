"""Makes a program with fixed sizes from a symbolic one, which is much quicker than another trace."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import sympy

from fxsplit.capture.program import Program, TensorInfo, copied, info, map_values
from fxsplit.capture.sizes import Shapes, evaluate, source_of


def at_sizes(program: Program, shapes: Shapes) -> Program:
    """``program`` for inputs of exactly these shapes, which must be ones that it is true for."""
    if not program.symbols:
        return program
    sizes = {name: shapes[index][dim] for name, (index, dim) in program.symbols.items()}
    evaluated = functools.lru_cache(maxsize=None, typed=True)(lambda formula: evaluate(source_of(formula), sizes))

    def number(value: Any) -> Any:
        return evaluated(value) if isinstance(value, sympy.Basic) else value

    def fixed(tensor: TensorInfo) -> TensorInfo:
        shape, stride = tuple(map(number, tensor.shape)), tuple(map(number, tensor.stride_formulas))
        return replace(tensor, shape=shape, example=shape, stride=stride or tensor.stride, stride_formulas=())

    copy = copied(program)
    map_values(copy.graph, number, fixed)
    return replace(
        copy,
        symbols={},
        cache_bytes={node: info(node).size_bytes for node in copy.cache_bytes},
        with_cache=program.with_cache and at_sizes(program.with_cache, shapes),
    )
