"""Finds a program whose guards hold for a call, and captures one if there is none."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fxsplit.capture.audit.guards import Guard
from fxsplit.capture.comparison import first_difference
from fxsplit.capture.effects import Effects
from fxsplit.capture.generalizing import MANY_MODULES, Trace, most_general
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import TRACE_LOCK, Capture
from fxsplit.errors import warn

MAX_ENTRIES = 24
KEEPS_CHANGING = "keeps changing its attributes or arguments, so that capturing costs more than it saves"
#: How many traces may come in a row, and the share of the time that further ones may take.
_BURST, _TRACING_SHARE = 16, 0.05
#: If this many calls in a row each change state that they read, it is a counter and not a flag.
_RECURRING = 3
#: A graph is compared with a second trace after this many calls, and this many times as long as a trace takes.
RECHECK_CALLS, RECHECK_PATIENCE = 20, 120


@dataclass(eq=False)
class Entry:
    """A program, or the reason why there is none, with the conditions under which it applies.

    Attributes:
        built: What has been made from the program.
        effects: The call's effects outside the graph. Apply them whenever the program runs.
        captured: The trace that the program or the reason is from.
    """

    program: Program | None
    reason: str | None = None
    signature: tuple[Any, ...] = ()
    shapes: Shapes = ()
    fits: Callable[[Shapes], bool] = lambda _: True
    guard: Guard = field(default_factory=Guard)
    built: dict[Any, Any] = field(default_factory=dict)
    effects: Effects | None = None
    captured: Capture | None = None
    calls_unchecked: int = 0

    def traced_at(self, shapes: Shapes) -> Program | None:
        """What a thorough trace would give for a call of these shapes that the entry applies to, if that is known."""
        captured = self.captured
        return captured.program if captured and captured.is_thorough and captured.fits(shapes) else None


class _Allowance:
    """A token bucket that limits the time spent on tracing."""

    def __init__(self) -> None:
        self._traces, self._counted_at_s, self._trace_s = float(_BURST), time.monotonic(), math.inf

    def is_left(self) -> bool:
        earned = _TRACING_SHARE * (time.monotonic() - self._counted_at_s) / self._trace_s
        self._traces, self._counted_at_s = min(self._traces + earned, _BURST), time.monotonic()
        return self._traces >= 1

    def spend(self, trace: Trace, inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
        capture = trace(inputs, earlier)
        self._traces, self._counted_at_s, self._trace_s = self._traces - 1, time.monotonic(), capture.cost_s
        return capture


class ProgramCache:
    """The programs of one function. ``likely_shapes`` gives those that its next calls are expected to have."""

    def __init__(self, likely_shapes: Callable[[Inputs], Sequence[Shapes]] = lambda _: ()) -> None:
        self._likely_shapes = likely_shapes
        self._entries: list[Entry] = []
        self._allowance = _Allowance()
        self._changes_in_a_row = 0
        self._recheck_at_s = -math.inf

    def lookup(self, inputs: Inputs, trace: Trace) -> Entry:
        if inputs.opaque:
            return Entry(None, f"takes an object of type {inputs.opaque}")
        entry, _ = self._find(inputs)
        if entry is None:
            with TRACE_LOCK:
                # Another thread's trace may have been in the way, or may have added what is wanted.
                entry, similar = self._find(inputs)
                if entry is None:
                    return self._capture(inputs, trace, similar)
        self._changes_in_a_row = 0
        entry.calls_unchecked += 1
        is_due = entry.calls_unchecked >= RECHECK_CALLS and time.monotonic() >= self._recheck_at_s
        # A pause in the middle of an answer would be felt.
        if is_due and entry.program and entry.captured and not inputs.is_decoding:
            entry = self._recheck(entry, entry.captured, inputs, trace)
        return _unless_aliased(entry, inputs)

    def has(self, inputs: Inputs) -> bool:
        """Whether ``lookup`` would find an entry without a new trace."""
        return self._find(inputs)[0] is not None

    def add(self, inputs: Inputs, capture: Capture, similar: Sequence[Entry] = ()) -> Entry:
        program, change = capture.program, capture.change
        self._changes_in_a_row = self._changes_in_a_row + 1 if change else 0
        recurs = self._changes_in_a_row >= _RECURRING
        reason = program.fallback_reasons[0] if program.fallback_reasons else change if recurs else None
        guard = (capture.lasting_guard if reason else capture.guard).with_tensors(capture.tensors)
        entry = Entry(None, str(reason) if reason else None, inputs.signature(), inputs.shapes, capture.fits, guard)
        entry.captured = capture
        if reason is None:
            entry.program, entry.effects = program, capture.effects
        elif not program.rejected and any(other.reason == entry.reason for other in similar):
            entry.fits = lambda _: True
        elif not program.rejected and len(program.calls) >= MANY_MODULES:
            # A reason seldom depends on the sizes, and finding out takes long. So that waits, like a second trace.
            until_s = time.monotonic() + RECHECK_PATIENCE * capture.cost_s
            entry.fits = lambda shapes: time.monotonic() < until_s or capture.fits(shapes)
        # A write that happens once, such as filling a cache, must not keep later calls eager.
        if recurs or reason is None or change is None:
            self._remember(entry)
        self._postpone_recheck(capture)
        return _unless_aliased(entry, inputs)

    def follow_weights(self) -> None:
        """The model's tensors have moved. A trace is on one device, so only what has been made from it is outdated."""
        for entry in self._entries:
            entry.guard, entry.built = entry.guard.after_moves(), {}

    def _find(self, inputs: Inputs) -> tuple[Entry | None, list[Entry]]:
        """The entry for this call, or else those that differ from it only in shapes."""
        signature, shapes = inputs.signature(), inputs.shapes
        similar = []
        for entry in self._entries:
            if entry.signature == signature and entry.guard.holds():
                if entry.fits(shapes):
                    self._remember(entry)
                    return entry, []
                similar.append(entry)
        return None, similar

    def _capture(self, inputs: Inputs, trace: Trace, similar: Sequence[Entry]) -> Entry:
        if not self._allowance.is_left():
            return similar[0] if similar and similar[0].reason else Entry(None, KEEPS_CHANGING)
        known = [entry.program for entry in similar if entry.program]
        others = [entry.shapes for entry in similar] if known else []
        # Fixed sizes may be there because the model could not be traced with the likely ones symbolic.
        if not similar or any(program.symbols for program in known):
            others += self._likely_shapes(inputs)
        return self.add(inputs, most_general(inputs, partial(self._allowance.spend, trace), others, known), similar)

    def _recheck(self, entry: Entry, first: Capture, inputs: Inputs, trace: Trace) -> Entry:
        """Trace again, in case the audit missed something. If that differs although all guards hold, drop the graph."""
        second = trace(inputs, [*first.earlier, entry.shapes] if first.program.symbols else ())
        entry.calls_unchecked = 0
        self._postpone_recheck(second)
        # Another thread may have changed the model since its guard was checked.
        with TRACE_LOCK:
            if (difference := first_difference(first, second)) is None or not entry.guard.holds():
                return entry
        reason = f"depends on something that fxsplit cannot watch: traced again, it {difference}"
        eager = Entry(None, reason, entry.signature, entry.shapes, guard=entry.guard)
        self._entries = [eager, *(other for other in self._entries if other.signature != entry.signature)]
        warn(
            f"The model {reason}. Its latest calls may have differed from the unsplit model's, and it runs eagerly "
            "from now on. Pass what changed as an argument, or keep it in an attribute of the model."
        )
        return eager

    def _postpone_recheck(self, capture: Capture) -> None:
        self._recheck_at_s = time.monotonic() + RECHECK_PATIENCE * capture.cost_s

    def _remember(self, entry: Entry) -> None:
        """Keep the most recently used entry first, but those with a program before those without."""
        if not self._entries or self._entries[0] is not entry:
            latest = [entry, *(other for other in self._entries if other is not entry)][:MAX_ENTRIES]
            self._entries = sorted(latest, key=lambda each: each.program is None)


def _unless_aliased(entry: Entry, inputs: Inputs) -> Entry:
    """A trace takes an input for a new tensor, so it gets ``is`` wrong for one that the model also holds."""
    if entry.program and any(map(entry.guard.watches, inputs.tensors)):
        return Entry(None, "is passed a tensor that it also holds")
    return entry
