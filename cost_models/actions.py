"""A schedule as data: what each stage does, and in which order.

The planner scores a schedule, the report draws it and the runtime runs it. A new kind of action needs a class here, a
place in ``schedule._Run.issue`` and a method of the interpreter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple

#: Forward only; every forward before any backward; or each backward as early as it can go.
ScheduleKind = Literal["inference", "flush", "1f1b"]


@dataclass(frozen=True)
class Action:
    """Something that one stage does for one micro-batch."""

    stage: int
    microbatch: int
    is_backward = False


class Forward(Action):
    """Run the stage's graph."""


class Backward(Action):
    """Compute the gradients of the stage's inputs and weights, less any that are put off."""

    is_backward = True


class WeightGradients(Action):
    """Compute the weights' gradients that the device's last ``Backward`` put off. No stage needs them."""

    is_backward = True


@dataclass(frozen=True)
class Send(Action):
    """Start copying what the stage has just computed, its results or its inputs' gradients, to all that need it."""

    is_backward: bool = False


@dataclass(frozen=True)
class Load(Action):
    """Copy streamed weights from the host, for the stage's next ``Forward`` or ``Backward``, which runs meanwhile.

    ``weights`` is the index of a site for the planner, and of one of the program's tensors for the runtime.
    """

    weights: int
    is_backward: bool = False


class Slot(NamedTuple):
    """An action, and when its device or link is expected to run it. The device waits ``wait_s`` for a ``Load``."""

    action: Action
    start_s: float = 0.0
    end_s: float = 0.0
    wait_s: float = 0.0

    @property
    def time_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True)
class Schedule:
    """The actions of one step, in the order that the host issues them: each after all that it needs."""

    slots: tuple[Slot, ...]

    @cached_property
    def end_s(self) -> float:
        return max([slot.end_s for slot in self.slots], default=0.0)

    @cached_property
    def actions(self) -> tuple[Action, ...]:
        return tuple([slot.action for slot in self.slots])

    @cached_property
    def forward_pass(self) -> tuple[Action, ...]:
        """The actions before the first backward. Under ``"flush"``, these run when the model is called."""
        return tuple(takewhile(lambda action: not action.is_backward, self.actions))

    @property
    def backward_pass(self) -> tuple[Action, ...]:
        """The other actions. Under ``"flush"``, these run in ``loss.backward()``."""
        return self.actions[len(self.forward_pass) :]

    def unwinding(self) -> Schedule:
        """This flush, with backward from the last micro-batch to the first, as the parts of one sequence need."""
        turn, last = len(self.forward_pass), max(action.microbatch for action in self.actions)
        unwound = (
            slot._replace(action=replace(slot.action, microbatch=last - slot.action.microbatch))
            for slot in self.slots[turn:]
        )
        return Schedule((*self.slots[:turn], *unwound))

    def with_loads(self, loads: Iterable[Slot]) -> Schedule:
        """Repeat ``loads`` for each micro-batch. Their times count from the start of the action that they are for."""
        loads_for, slots = defaultdict[tuple[type[Action], int], list[Slot]](list), []
        for load in loads:
            loads_for[Backward if load.action.is_backward else Forward, load.action.stage].append(load)
        for slot in self.slots:
            for action, start_s, end_s, wait_s in loads_for[type(slot.action), slot.action.stage]:
                action = replace(action, microbatch=slot.action.microbatch)
                slots.append(Slot(action, slot.start_s + start_s, slot.start_s + end_s, wait_s))
            slots.append(slot)
        return Schedule(tuple(slots))
