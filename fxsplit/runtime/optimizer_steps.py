"""The one pair of hooks around every optimizer's step in this process. Other modules subscribe to it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class Moment(enum.Enum):
    START = enum.auto()
    #: After the step's closure, which makes the gradients and may move the weights. Without one, right after the start.
    HAS_GRADIENTS = enum.auto()
    END = enum.auto()


_SUBSCRIBERS: dict[Moment, dict[Callable[[Optimizer], None], None]] = {moment: {} for moment in Moment}


def at_every_step(moment: Moment, subscriber: Callable[[Optimizer], None]) -> None:
    """Call ``subscriber`` with each optimizer that steps from now on. Subscribing again changes nothing."""
    _register_hooks()
    _SUBSCRIBERS[moment][subscriber] = None


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _notify(Moment.END, optimizer))


def _notify(moment: Moment, optimizer: Optimizer) -> None:
    for subscriber in list(_SUBSCRIBERS[moment]):
        subscriber(optimizer)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _notify(Moment.START, optimizer)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not (callable(closure) and _SUBSCRIBERS[Moment.HAS_GRADIENTS]):
        return _notify(Moment.HAS_GRADIENTS, optimizer)

    def then_notify(*args: Any, **kwargs: Any) -> torch.Tensor:
        loss = closure(*args, **kwargs)
        _notify(Moment.HAS_GRADIENTS, optimizer)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": then_notify}
    return (args[0], then_notify, *args[2:]), kwargs
