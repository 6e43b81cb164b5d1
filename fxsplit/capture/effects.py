"""What a call does besides computing tensors: its writes to Python state and its warnings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.capture.audit.places import Member, Write
from fxsplit.capture.guards import SYMBOLIC, same
from fxsplit.capture.sizes import evaluate, formula_of, read_sizes, source_of


class Effects:
    """A traced call's effects, which are repeated whenever its graph runs.

    Args:
        early: The writes that had been made at the first op that may raise on its values, if there is such an op.
        symbols: Where each symbolic size is found among the inputs.
        fallible_ops: How many ops may raise. If several may, it is not known which one an error comes from.
    """

    def __init__(
        self,
        writes: Sequence[Write],
        early: Sequence[Write],
        warnings: Sequence[Callable[[], None]],
        symbols: Mapping[str, tuple[int, int]],
        fallible_ops: int,
    ) -> None:
        self.warnings, self._symbols, self._is_order_known = warnings, symbols, fallible_ops < 2
        self._writes, self._early = ([(each, _map(_as_formula, each.after)) for each in own] for own in (writes, early))

    def __call__(self, *inputs: torch.Tensor) -> None:
        for warn in self.warnings:
            warn()
        for write, value in self._computed(self._writes, read_sizes(self._symbols, *inputs)):
            write.store(value)

    @contextlib.contextmanager
    def applied(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Have the effects for a run of the graph. If that raises, take back the writes after the failing op."""
        old = [(each, each.place.read() if isinstance(each.place, Member) else each.before) for each, _ in self._writes]
        self(*inputs)
        try:
            yield
        except Exception as error:
            sizes = read_sizes(self._symbols, *inputs)
            for write, value in (*reversed(old), *self._computed(self._early, sizes)):
                write.store(value)
            if not self._is_order_known and not same(self.values(sizes), self.values(sizes, early=True)):
                labels = ", ".join(dict.fromkeys(write.label for write, _ in self._writes))
                error.add_note(f"fxsplit ran a graph, so the failed call may not have updated {labels}.")
            raise

    def values(self, sizes: Mapping[str, int], *, early: bool = False) -> tuple[tuple[str, Any], ...]:
        """What is written where, for inputs with these sizes."""
        computed = self._computed(self._early if early else self._writes, sizes)
        return tuple(sorted(((write.label, value) for write, value in computed), key=lambda pair: pair[0]))

    def _computed(self, writes: Sequence[tuple[Write, Any]], sizes: Mapping[str, int]) -> list[tuple[Write, Any]]:
        def computed(value: Any) -> Any:
            return evaluate(value.source, sizes) if isinstance(value, _Formula) else value

        return [(write, _map(computed, value) if self._symbols else value) for write, value in writes]


@dataclass(frozen=True)
class _Formula:
    """A value that is computed from the inputs' sizes."""

    source: str


class _Size(tuple[Any, ...]):
    """A ``torch.Size`` that can hold formulas."""


def _as_formula(value: Any) -> Any:
    if isinstance(value, SYMBOLIC) and not isinstance(value := formula_of(value), int | float):
        return _Formula(source_of(value))
    return value


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) not in (tuple, torch.Size, _Size):
        return function(value)
    items = [_map(function, each) for each in value]
    if type(value) is tuple:
        return value if all(new is old for new, old in zip(items, value, strict=True)) else tuple(items)
    return _Size(items) if any(isinstance(each, _Formula) for each in items) else torch.Size(items)
