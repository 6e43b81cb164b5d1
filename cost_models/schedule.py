"""The order in which stages run their micro-batches, and how long that takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

#: Forward only; every forward before any backward; or each backward as early as it can go.
Kind = Literal["inference", "flush", "1f1b"]


class Transfer(NamedTuple):
    """What a stage needs from an earlier one for each micro-batch, and the gradients' way back."""

    source: int
    forward_s: float = 0.0
    backward_s: float = 0.0


@dataclass(frozen=True)
class StageCost:
    """One stage's times for one micro-batch.

    ``host_s`` is what the one Python thread spends issuing its forward and its backward.
    """

    device: int
    forward_s: float
    backward_s: float
    host_s: float = 0.0
    receives: tuple[Transfer, ...] = ()


class Slot(NamedTuple):
    stage: int
    microbatch: int
    backward: bool
    start_s: float
    end_s: float


def timeline(stages: Sequence[StageCost], microbatches: int, kind: Kind) -> tuple[Slot, ...]:
    """Every task of a step, in the order that the host issues them: each after all that it needs."""
    tasks = [(stage, part) for part in range(microbatches) for stage in range(len(stages))]
    order = [(*task, False) for task in tasks]
    if kind != "inference":
        order += [(*task, True) for task in reversed(tasks)]
    slots, now_s = [], 0.0
    for stage, part, backward in order:
        start_s, now_s = now_s, now_s + (stages[stage].backward_s if backward else stages[stage].forward_s)
        slots.append(Slot(stage, part, backward, start_s, now_s))
    return tuple(slots)
