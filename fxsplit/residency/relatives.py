"""Compiled models whose placements depend on each other.

A *copy*, made with ``copy.deepcopy``, has each weight on the same device as its original, as a moving average needs.
It follows every move of the original until it is trained itself.

An *ensemble* is models that take turns on the same devices, as those of a diffusers pipeline do. They share one
``max_memory``. When one of them lacks room, the others step aside and are placed around it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.frontend.overrides import STATE
from fxsplit.interrupts import with_cleanup
from fxsplit.plans import Plan
from fxsplit.residency.moving import held_memory

if TYPE_CHECKING:
    from fxsplit.frontend.split import Split

T = TypeVar("T")

#: A model that has needed the others to step aside this often will need it at every turn.
_TURNS = 3


class WantsRoomError(DoesNotFitError):
    """A model fits, but would be clearly faster if the rest of its ensemble stepped aside."""


class Relatives:
    """Those of one compiled model.

    Attributes:
        has_precedence: Set for the model that does most of an ensemble's work, until its first plan.
        has_moved: Whether the model's weights have moved since its relatives last heard.
    """

    def __init__(self) -> None:
        self.has_precedence = False
        self.has_moved = False
        self._copies: weakref.WeakSet[Split] = weakref.WeakSet()
        self._original: weakref.ref[Split] | None = None
        self._ensemble: weakref.WeakSet[Split] = weakref.WeakSet()
        self._turns = 0

    # ---- copies ----------------------------------------------------------------------------------

    @property
    def is_copy(self) -> bool:
        return self._original is not None

    @property
    def is_following(self) -> bool:
        """Whether an original decides where the weights are."""
        original = self._original() if self._original else None
        return original is not None and _is_live(original) and original.plan is not None

    def follow(self, own: Split, source: Split) -> None:
        """``own``, whose relatives these are, is a new copy of ``source``."""
        original = (source.relatives._original and source.relatives._original()) or source
        self._original = weakref.ref(original)
        original.relatives._copies.add(own)

    def stop_following(self) -> None:
        self._original = None

    def copies(self) -> list[Split]:
        if self._copies:
            # A compiled model refers to itself, so one that was dropped lives until it is collected.
            gc.collect()
        return [each for each in self._copies if _is_live(each) and each.relatives.is_copy]

    def announce(self, plan: Plan | None) -> None:
        """After a move: bring the copies along, and have the ensemble check its calls again."""
        if not self.has_moved:
            return
        for member in self.ensemble():
            member.deployment.forget_fits()
        # A copy that is in use is tried again at the next call.
        self.has_moved = plan is not None and not all([_bring(each, plan) for each in self.copies()])  # noqa: C419

    # ---- the ensemble ----------------------------------------------------------------------------

    def join(self, others: Sequence[Split], *, has_precedence: bool) -> None:
        self._ensemble, self.has_precedence = weakref.WeakSet(others), has_precedence

    def ensemble(self) -> list[Split]:
        """The other members, largest first."""
        return sorted(filter(_is_live, self._ensemble), key=lambda each: -weights_bytes([each.model]).total())

    def with_room(self, model: nn.Module, action: Callable[[], T]) -> T:
        """Run ``action``, which places ``model``. If room is lacking, run it again with the others off the devices."""
        try:
            return action()
        except DoesNotFitError:
            if not (others := self.ensemble()):
                raise

        def alone() -> T:
            for other in others:
                other.when_idle(other.deployment.step_aside)
            return action()

        result = with_cleanup(alone, functools.partial(place_provisionally, others))
        self._turns += 1
        if self._turns == _TURNS:
            warn(
                f"The pipeline's other models keep moving to make room for its {type(model).__name__}, which is slow. "
                "Add a device, pass offload=True, or use smaller images, tiling or a smaller batch."
            )
        return result


def place_provisionally(members: Sequence[Split]) -> None:
    """A member for which no room is left waits on the host until its next call."""
    for member in members:
        with contextlib.suppress(DoesNotFitError):
            member.when_idle(functools.partial(member.deployment.follow_changes, place_unplanned=True))


def weights_bytes(models: Sequence[nn.Module]) -> Counter[torch.device]:
    held = Counter[torch.device]()
    for model in models:
        held.update({device: memory.weights for device, memory in held_memory(model, ()).items()})
    return held


def _bring(copy: Split, plan: Plan) -> bool:
    try:
        return copy.when_idle(functools.partial(copy.deployment.move_to, plan))
    except FxsplitError as error:
        copy.relatives.stop_following()
        warn(f"A copy of the {plan.model} could not follow it, so their weights are on different devices. {error}")
        return True


def _is_live(split: Split) -> bool:
    """False once its model has been restored, or compiled again."""
    return vars(split.model).get(STATE) is split
