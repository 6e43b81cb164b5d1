"""Symbolic sizes, which let one graph serve inputs of many shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from fxsplit._compat.torch_private import SYMPY_INTERP, PythonPrinter, ShapeEnv, symbolic_size
from fxsplit.capture.audit.guards import SYMBOLIC

Shapes = tuple[tuple[int, ...], ...]


class InputSizes:
    """The shapes to trace with: symbolic wherever ``earlier`` calls differ from this one."""

    def __init__(self, shapes: Shapes, earlier: Sequence[Shapes] = ()) -> None:
        self._shapes = shapes
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        # Sizes that have always been equal, such as the batch of each input, share a symbol.
        self._by_history: dict[tuple[int, ...], torch.SymInt] = {}
        self.traced = [
            [self._size((*(each[index][dim] for each in earlier), size)) for dim, size in enumerate(shape)]
            for index, shape in enumerate(shapes)
        ]
        self.symbols = {
            str(size.node.expr): (index, dim)
            for index, shape in enumerate(self.traced)
            for dim, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        }

    def _size(self, history: tuple[int, ...]) -> int | torch.SymInt:
        # Sizes 0 and 1 broadcast and stride differently, so they get graphs of their own.
        if len(set(history)) == 1 or history[-1] < 2:
            return history[-1]
        if history not in self._by_history:
            self._by_history[history] = symbolic_size(self._env, f"size{len(self._by_history)}", history[-1])
        return self._by_history[history]

    @property
    def shape_env(self) -> ShapeEnv | None:
        return self._env if self.symbols else None

    def guard(self) -> Callable[[Shapes], bool]:
        """After the trace: whether other shapes would have led it down the same path."""
        if not self.symbols:
            return self._shapes.__eq__
        sizes: list[Any] = [size for shape in self.traced for size in shape]
        fixed = [(index, size) for index, size in enumerate(sizes) if isinstance(size, int)]
        free = [index for index, size in enumerate(sizes) if not isinstance(size, int)]
        condition = self._env.produce_guards_expression([sizes[index] for index in free], ignore_static=False)
        code = compile(condition or "True", "<shape guard>", "eval")

        def holds(shapes: Shapes) -> bool:
            now = [size for shape in shapes for size in shape]
            return (
                all(now[index] == size for index, size in fixed)
                and all(now[index] >= 2 for index in free)
                and eval(code, SYMPY_INTERP, {"L": {f"t{n}": now[index] for n, index in enumerate(free)}})
            )

        return holds


def example_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def formula_of(size: Any) -> Any:
    """A plain number, or a sympy formula in the inputs' sizes."""
    if not isinstance(size, SYMBOLIC):
        return size
    return size.node.expr if size.node.expr.free_symbols else size.node.hint


@functools.lru_cache(maxsize=4096, typed=True)
def source_of(formula: sympy.Basic) -> str:
    return PythonPrinter().doprint(formula)


def read_sizes(symbols: Mapping[str, Sequence[int]], *inputs: torch.Tensor) -> dict[str, int]:
    return {name: inputs[index].shape[dim] for name, (index, dim) in symbols.items()}


def evaluate(source: str, sizes: Mapping[str, int]) -> Any:
    return eval(_compiled(source), SYMPY_INTERP, sizes)


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Any:
    return compile(source, "<size>", "eval")
