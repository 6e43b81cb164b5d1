"""Results that still wait for their backward pass, which needs the weights to stay where they are."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit.integrations import is_cache
from fxsplit.runtime.draws import fingerprint
from fxsplit.trees import reachable_tensors, tensors_in

_MOST_STARTS = 4096


class PendingBackward:
    """True while any watched result is waiting, and for a call that repeats an eager one in order to differentiate it.

    That is what GradCache and a reentrant checkpoint do. On other devices, an eager call would draw other numbers.
    """

    def __init__(self) -> None:
        self._waiting: set[weakref.ref[_Token]] = set()
        self._starts: dict[torch.device, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_STARTS))

    def __bool__(self) -> bool:
        if torch.is_grad_enabled() and any(fingerprint(at) in starts for at, starts in list(self._starts.items())):
            return True
        return any((token := weak()) and not token.done for weak in list(self._waiting))

    def note_draws(self, generator: torch.device, start: int) -> None:
        """An eager call without gradients has ended. ``start`` was the fingerprint of its generator before it."""
        if fingerprint(generator) != start:
            self._starts[generator].append(start)

    def watch(self, results: Any) -> None:
        tensors = reachable_tensors(results, is_cache) if torch.is_grad_enabled() else tensors_in(results)
        if nodes := {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}:
            token = _Token()
            self._waiting.add(weakref.ref(token, self._waiting.discard))
            for node in nodes:
                node.register_prehook(token)


class _Token:
    """Lives as long as the autograd nodes that it is a hook of."""

    done = False

    def __call__(self, gradients: Any) -> None:
        self.done = self.done or not private.backward_retains_graph()
