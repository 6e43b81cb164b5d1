"""Results that still wait for their backward pass, which needs the weights to stay where they are."""

from __future__ import annotations

import weakref
from typing import Any

from fxsplit.trees import tensors_in


class PendingBackward:
    """True while any watched result is waiting."""

    def __init__(self) -> None:
        self._waiting: set[weakref.ref[_Token]] = set()

    def __bool__(self) -> bool:
        return any((token := weak()) and not token.done for weak in list(self._waiting))

    def watch(self, results: Any) -> None:
        if nodes := [tensor.grad_fn for tensor in tensors_in(results) if tensor.grad_fn is not None]:
            token = _Token()
            self._waiting.add(weakref.ref(token, self._waiting.discard))
            for node in nodes:
                node.register_prehook(token)


class _Token:
    """Lives as long as the autograd nodes that it is a hook of."""

    done = False

    def __call__(self, gradients: Any) -> None:
        self.done = True
