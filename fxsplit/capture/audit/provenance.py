"""Where in the model an op or a fallback reason comes from."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from fxsplit._compat.dynamo import Compiler


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a submodule.

    Attributes:
        name: The module's path, followed by ``@1``, ``@2`` for its later calls.
        reference: A module may store a result, whose autograd graph holds this. Python cannot collect such a cycle.
        position: How many nodes were recorded before it.
        source: The user's line that made the call.
    """

    name: str
    reference: weakref.ref[torch.nn.Module]
    position: int
    source: str

    @property
    def module(self) -> torch.nn.Module:
        module = self.reference()
        assert module is not None
        return module

    @property
    def path(self) -> str:
        return self.name.partition("@")[0]


@dataclass(frozen=True)
class Origin:
    """Where a node came from.

    Attributes:
        calls: The submodule calls around it, outermost first.
        checkpoint: Which of the model's own checkpoints it is in.
        autocast: Autocast's dtype, if autocast may act inside this op. Other casts are nodes.
        compiler: That of the outermost ``torch.compile`` around it, inside the traced call.
    """

    position: int = -1
    calls: tuple[Call, ...] = ()
    source: str = ""
    checkpoint: int | None = None
    autocast: torch.dtype | None = None
    compiler: Compiler | None = None


@dataclass(frozen=True)
class FallbackReason:
    """Something that the model does and its graph would not. A transient one, like filling a cache, may not recur."""

    what: str
    source: str = ""
    calls: tuple[Call, ...] = ()
    is_transient: bool = False

    def __str__(self) -> str:
        return f"{self.what} ({self.source})" if self.source else self.what
