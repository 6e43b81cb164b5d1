"""A schedule as data: what each stage does, and in which order.

The planner scores a schedule, the report draws it and the runtime runs it. Each kind of action is a class, and each of
those three handles it by its type. An action starts the copies of its results as it ends, so sending is not one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

#: Forward only; every forward before any backward; or each backward as early as it can go.
ScheduleKind = Literal["inference", "flush", "1f1b"]


@dataclass(frozen=True, slots=True)
class Forward:
    """Run a stage on one micro-batch."""

    stage: int
    microbatch: int


@dataclass(frozen=True, slots=True)
class Backward:
    """Compute the gradients of a stage's inputs and weights for one micro-batch, less any that are put off."""

    stage: int
    microbatch: int


@dataclass(frozen=True, slots=True)
class WeightGradients:
    """Compute the weights' gradients that the device's last action, a ``Backward``, put off. No stage needs them."""

    stage: int
    microbatch: int


Action = Forward | Backward | WeightGradients


class Slot(NamedTuple):
    """An action, and when its device is expected to run it."""

    action: Action
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Schedule:
    """The actions of one step, in the order that the host issues them: each after all that it needs."""

    slots: tuple[Slot, ...]

    @cached_property
    def end_s(self) -> float:
        return max((slot.end_s for slot in self.slots), default=0.0)

    @cached_property
    def actions(self) -> tuple[Action, ...]:
        return tuple(slot.action for slot in self.slots)

    @cached_property
    def forward_pass(self) -> tuple[Action, ...]:
        """The actions before the first backward. Under ``"flush"``, these run when the model is called."""
        turns = (index for index, action in enumerate(self.actions) if isinstance(action, Backward))
        return self.actions[: next(turns, None)]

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
