"""Finds the program that is true for a call, and captures one when none is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.fx.node import Node, map_aggregate

from fxsplit.capture.guards import Guard
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program, alias_of, info, op_name
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture

MAX_ENTRIES = 24
#: Captures that may come in a row, and the calls that earn another. Past that, running eagerly is faster.
_BURST = 16
_CALLS_PER_CAPTURE = 50

Trace = Callable[[Inputs, Sequence[Shapes]], Capture]


@dataclass(eq=False)
class Entry:
    """A program, or the reason why there is none, and when that holds.

    Attributes:
        built: What has been made from the program.
        redo: The call's writes to Python state, to be made whenever the program runs.
    """

    program: Program | None
    reason: str | None = None
    signature: tuple[Any, ...] = ()
    shapes: Shapes = ()
    fits: Callable[[Shapes], bool] = lambda _: True
    guard: Guard = field(default_factory=Guard)
    built: dict[Any, Any] = field(default_factory=dict)
    redo: Callable[[], None] | None = None


class ProgramCache:
    """The programs of one function."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._credit = float(_BURST)
        self._wrote_last = False

    def lookup(self, inputs: Inputs, trace: Trace) -> Entry:
        if inputs.opaque:
            return Entry(None, f"takes an object of type {inputs.opaque}")
        self._credit = min(self._credit + 1 / _CALLS_PER_CAPTURE, _BURST)
        signature, shapes = inputs.signature(), inputs.shapes
        similar = []
        for entry in self._entries:
            if entry.signature == signature and entry.guard.holds():
                if entry.fits(shapes):
                    self._remember(entry)
                    return entry
                similar.append(entry)
        if self._credit < 1:
            return (
                similar[0]
                if similar and similar[0].reason
                else Entry(None, "keeps changing its attributes or arguments")
            )
        self._credit -= 1
        return self.add(inputs, _capture(inputs, trace, similar), similar)

    def add(self, inputs: Inputs, capture: Capture, similar: Sequence[Entry] = ()) -> Entry:
        program = capture.program
        recurs, self._wrote_last = capture.wrote and self._wrote_last, capture.wrote
        redo = None if recurs or not all(doubt.passing for doubt in program.doubts) else capture.redo
        reason = str(program.doubts[0]) if program.doubts and not redo else None
        guard = capture.watch.guard(ignoring_writes=not redo)
        entry = Entry(None if reason else program, reason, inputs.signature(), inputs.shapes, capture.fits, guard)
        entry.redo = redo
        if reason and not program.rejected and any(other.reason == reason for other in similar):
            entry.fits = lambda _: True
        # A refusal for a write that does not recur would outlast its cause.
        if recurs or redo or not capture.wrote:
            self._remember(entry)
        return entry

    def _remember(self, entry: Entry) -> None:
        """Keep the latest first, but any program before any refusal."""
        if not self._entries or self._entries[0] is not entry:
            latest = [entry, *(other for other in self._entries if other is not entry)][:MAX_ENTRIES]
            self._entries = sorted(latest, key=lambda each: each.program is None)


def _capture(inputs: Inputs, trace: Trace, similar: Sequence[Entry]) -> Capture:
    """Trace with the sizes that have changed left symbolic, if the model does the same with those."""
    programs = [entry.program for entry in similar if entry.program]
    if not programs:
        return trace(inputs, ())
    symbolic = trace(inputs, [entry.shapes for entry in similar])
    if any(_does_the_same(symbolic.program, each) for each in programs):
        return symbolic
    # Either these sizes take another path, or the model can tell a symbol from an int.
    fixed = trace(inputs, ())
    return symbolic if _does_the_same(symbolic.program, fixed.program) else fixed


def _does_the_same(symbolic: Program, other: Program) -> bool:
    """Whether the ops and their constants are equal. Reshapes are left out: a fixed size can make one needless."""
    if symbolic.doubts:
        return False
    ours, theirs = _work(symbolic), _work(other)
    return len(ours) == len(theirs) and all(
        isinstance(a, Node | sympy.Basic) or repr(a) == repr(b) for a, b in zip(ours, theirs, strict=True)
    )


def _work(program: Program) -> list[Any]:
    work: list[Any] = []
    for node in program.ops:
        selects = (
            op_name(node) in ("slice", "select", "narrow") and info(node).shape != info(node.all_input_nodes[0]).shape
        )
        if selects or (alias_of(node) is None and op_name(node) not in ("reshape", "flatten", "contiguous")):
            map_aggregate((op_name(node), node.args, node.kwargs), work.append)
    return work
