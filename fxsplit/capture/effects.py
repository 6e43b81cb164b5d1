"""What a call does besides computing tensors: its writes to Python state and its warnings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.capture.audit.guards import SYMBOLIC, same
from fxsplit.capture.audit.places import Member, Write
from fxsplit.capture.sizes import evaluate, formula_of, read_sizes, source_of


@dataclass(frozen=True)
class Effects:
    """A traced call's effects, which are repeated whenever its graph runs. Call it with the input tensors.

    Attributes:
        early_writes: Those that had been made at the first op that may raise an error because of its values.
        fallible_ops: How many such ops there are. With several, it is not known which one an error comes from.
        symbols: Where each symbolic size is found among the inputs.
    """

    writes: Sequence[Write]
    early_writes: Sequence[Write]
    fallible_ops: int
    warnings: Sequence[Callable[[], None]]
    symbols: Mapping[str, tuple[int, int]]

    def __call__(self, *inputs: torch.Tensor) -> None:
        for warn in self.warnings:
            warn()
        for write in self.writes:
            write.store(_with_sizes(write.after, read_sizes(self.symbols, *inputs)))

    @contextlib.contextmanager
    def applied(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Have the effects for a run of the graph. If that raises, take back the writes after the failing op."""
        old = [(each, each.place.read() if isinstance(each.place, Member) else each.before) for each in self.writes]
        self(*inputs)
        try:
            yield
        except Exception as error:
            sizes = read_sizes(self.symbols, *inputs)
            early = [(each, _with_sizes(each.after, sizes)) for each in self.early_writes]
            for write, value in (*reversed(old), *early):
                write.store(value)
            if self.fallible_ops > 1 and not same(values_of(self.writes, sizes), values_of(self.early_writes, sizes)):
                labels = ", ".join(dict.fromkeys(write.label for write in self.writes))
                error.add_note(f"fxsplit ran a graph, so the failed call may not have updated {labels}.")
            raise


def values_of(writes: Sequence[Write], sizes: Mapping[str, int]) -> tuple[tuple[str, Any], ...]:
    """What is written where, for inputs with these sizes."""
    return tuple((each.label, _with_sizes(each.after, sizes)) for each in sorted(writes, key=lambda each: each.label))


def _with_sizes(value: Any, sizes: Mapping[str, int]) -> Any:
    """``value``, with a number in place of each symbolic size."""
    if isinstance(value, SYMBOLIC):
        return formula if isinstance(formula := formula_of(value), int | float) else evaluate(source_of(formula), sizes)
    if not sizes or type(value) not in (tuple, torch.Size):
        return value
    items = [_with_sizes(each, sizes) for each in value]
    return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
