"""Keeps an eager model's own backward code working across devices.

A checkpoint's recomputation and a custom function's backward run later, outside the mode that moved
their operands in forward. Torch has no public hook for either, so their constructors are wrapped.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxsplit import torch_private as private
from fxsplit.runtime.draws import drawing_from, random_state

Resume = Callable[[], contextlib.AbstractContextManager[Any]]

_LOCAL = threading.local()
_PATCHING = threading.Lock()
_patches = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def resuming_in_backward(resume: Callable[[], Resume | None], devices: Sequence[torch.device]) -> Iterator[None]:
    """Have backward code that is set up inside run in the context that ``resume()`` gives at that point, if any."""
    global _users
    outer, _LOCAL.call = getattr(_LOCAL, "call", None), (resume, devices)
    with _PATCHING:
        _users += 1
        if _users == 1:
            _patches.enter_context(private.patched(private.CheckpointFrame, "__init__", _checkpoint_init))
            _patches.enter_context(private.patched(private.CustomFunctionNode, "__init__", _function_init))
    try:
        yield
    finally:
        _LOCAL.call = outer
        with _PATCHING:
            _users -= 1
            if _users == 0:
                _patches.close()


def _context(*, repeats_forward: bool) -> Resume | None:
    call: Any = getattr(_LOCAL, "call", None)
    resume = call and call[0]()
    if not resume or not repeats_forward:
        return resume or None
    # A checkpoint restores the generators of its arguments' devices only, and its dropout may be elsewhere.
    states = {device: random_state(device) for device in call[1]}

    @contextlib.contextmanager
    def with_same_draws() -> Iterator[None]:
        with drawing_from(states), resume():
            yield

    return with_same_draws


_plain_checkpoint_init = private.CheckpointFrame.__init__


def _checkpoint_init(frame: Any, *args: Any, **kwargs: Any) -> None:
    _plain_checkpoint_init(frame, *args, **kwargs)
    if resume := _context(repeats_forward=True):
        recompute = frame.recompute_fn

        def resumed(*args: Any, **kwargs: Any) -> Any:
            with resume():
                return recompute(*args, **kwargs)

        frame.recompute_fn = resumed


def _function_init(node: Any) -> None:
    is_checkpoint = getattr(node, "_forward_cls", None) is private.CheckpointFunction
    if not (resume := _context(repeats_forward=is_checkpoint)):
        return
    weak = weakref.ref(node)

    def apply(*gradients: Any) -> Any:
        node: Any = weak()
        with resume():
            results = type(node).apply(node, *gradients)
        results = results if isinstance(results, tuple) else (results,)
        devices = iter(device for device in private.gradient_devices(node) if device is not None)
        wanted = [next(devices) if needed else None for needed in node.needs_input_grad]
        moved = [
            each.to(device) if device and each is not None else each
            for each, device in zip(results, wanted, strict=False)
        ]
        return (*moved, *results[len(moved) :])

    node.apply = apply
