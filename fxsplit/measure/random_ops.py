"""Measures random ops without drawing from the generators that the user's threads share.

Saving and restoring a generator's state would make another thread draw the same numbers twice.
"""

from __future__ import annotations

from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit.measure.cases import Case

#: The argument that holds the dropout rate of attention, and of recurrent layers.
_RATES = ("dropout_p", "dropout")


def draws(case: Case) -> bool:
    if not isinstance(case.target, private.OpOverload) or torch.Tag.nondeterministic_seeded not in case.target.tags:
        return False
    named = case.arguments
    return named.get("train") is not False and all(named.get(rate) != 0 for rate in _RATES)


def without_dropout(case: Case) -> Case | None:
    """The same op with its dropout turned off, if dropout is only a part of what it does."""
    rate = next((name for name in _RATES if name in case.arguments), None)
    return case.given(rate, 0.0) if rate else None


class OwnGenerator(private.TorchDispatchMode):
    """Gives this thread's random ops on the CPU a generator of their own. An op that takes none raises ValueError."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Such as `rand`, whose overload `generator` differs from the plain one only in that argument.
            names = [argument.name for argument in private.schema(func).arguments]
            if "generator" not in names and "generator" in func.overloadpacket.overloads():
                func = func.overloadpacket.generator
            elif "generator" not in names[len(args) :]:
                raise ValueError(f"{func} would draw from the shared generator")
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)
