"""The memory that the process's compiled models have planned for, and not allocated yet.

A generator's optimizer state does not exist when its critic is planned, but the critic must leave room for it.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from cost_models.memory import Memory


class Claimant(Protocol):
    model: nn.Module

    def claim(self, optimizers: Sequence[torch.optim.Optimizer]) -> Claim: ...


@dataclass(frozen=True)
class Claim:
    """Bytes by device.

    Attributes:
        lasting: Gradients and optimizer state that are still to come.
        peak: Those, and what a call needs while it runs.
        largest_call: The most that any one of the models needs while it runs, beyond ``lasting``.
        models: The names of the models' classes.
    """

    lasting: Counter[torch.device] = field(default_factory=Counter)
    peak: Counter[torch.device] = field(default_factory=Counter)
    largest_call: Counter[torch.device] = field(default_factory=Counter)
    models: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        model: str,
        planned: Mapping[torch.device, Memory],
        held: Mapping[torch.device, Memory],
        *,
        is_pending: bool,
    ) -> Claim:
        """``is_pending`` says that a call's activations are allocated now."""
        lasting, peak = Counter[torch.device](), Counter[torch.device]()
        for device, memory in planned.items():
            has = held.get(device, Memory())
            lasting[device] = max(memory.gradients - has.gradients, 0) + max(memory.optimizer - has.optimizer, 0)
            peak[device] = lasting[device] + max(growing_bytes(memory) - is_pending * memory.activations, 0)
        return cls(lasting, peak, peak - lasting, (model,))


_CLAIMANTS: weakref.WeakSet[Claimant] = weakref.WeakSet()


def register(claimant: Claimant) -> None:
    _CLAIMANTS.add(claimant)


def claims_besides(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> Claim:
    """The claims of the models that are no part of ``model``."""
    own = set(model.modules())
    claims = [other.claim(optimizers) for other in list(_CLAIMANTS) if other.model not in own]
    return Claim(
        sum((claim.lasting for claim in claims), Counter()),
        sum((claim.peak for claim in claims), Counter()),
        functools.reduce(operator.or_, (claim.largest_call for claim in claims), Counter()),
        tuple(name for claim in claims if +claim.lasting for name in claim.models),
    )


def growing_bytes(memory: Memory) -> int:
    """The part of a peak that is there only during a call or an optimizer's step."""
    return memory.peak_bytes - memory.weights - memory.gradients - memory.optimizer
