"""Keeps an eager model's own backward code working across devices.

A checkpoint's recomputation and a custom function's backward run later, outside the mode that moved
their operands in forward. Torch has no public hook for either, so their constructors are wrapped while any
eager call runs. On other threads the wrappers only call the originals.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from fxsplit._compat import torch_private as private
from fxsplit.interrupts import with_cleanup, with_patches
from fxsplit.runtime.draws import drawing_from, random_state

T = TypeVar("T")

#: Runs a function as if it were at a certain point of an eager call.
Resume = Callable[[Callable[[], Any]], Any]


class Resumable(Protocol):
    @property
    def accelerators(self) -> Sequence[torch.device]: ...

    def resumer(self, *, repeats_forward: bool) -> Resume | None:
        """How backward can come back to the present point of the call; None if it need not."""


_LOCAL = threading.local()


def resuming_in_backward(call: Resumable, action: Callable[[], T]) -> T:
    """Run ``action``. The backward code that it sets up will run as a part of ``call``."""
    outer = getattr(_LOCAL, "call", None)

    def run() -> T:
        _LOCAL.call = call
        return with_patches(_PATCHES, action)

    return with_cleanup(run, lambda: setattr(_LOCAL, "call", outer))


def _resumer(*, repeats_forward: bool) -> Resume | None:
    call: Resumable | None = getattr(_LOCAL, "call", None)
    return None if call is None else call.resumer(repeats_forward=repeats_forward)


def _random_states() -> dict[torch.device, torch.Tensor]:
    """A checkpoint restores the generators of its arguments' devices only, and its dropout may be elsewhere."""
    return {device: random_state(device) for device in _LOCAL.call.accelerators}


_plain_checkpoint_init = private.CheckpointFrame.__init__


def _checkpoint_init(frame: Any, *args: Any, **kwargs: Any) -> None:
    _plain_checkpoint_init(frame, *args, **kwargs)
    if (resume := _resumer(repeats_forward=True)) is None:
        return
    recompute = frame.recompute_fn
    states = _random_states() if _preserves_random_state(recompute) else {}

    def resumed(*args: Any, **kwargs: Any) -> Any:
        with drawing_from(states):
            return resume(functools.partial(recompute, *args, **kwargs))

    frame.recompute_fn = resumed


def _preserves_random_state(recompute: Any) -> bool:
    """Generators are shared with other threads, so they are set back only where the checkpoint does that too."""
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return "preserve_rng_state" not in cells or cells["preserve_rng_state"].cell_contents


def _function_init(node: Any) -> None:
    is_checkpoint = getattr(node, "_forward_cls", None) is private.CheckpointFunction
    if (resume := _resumer(repeats_forward=is_checkpoint)) is None:
        return
    weak, states = weakref.ref(node), _random_states() if is_checkpoint else {}

    def apply(method: Callable[..., Any], *gradients: Any) -> Any:
        node: Any = weak()
        with drawing_from(states if is_checkpoint and node.preserve_rng_state else {}):
            results = resume(functools.partial(method, node, *gradients))
        results = results if isinstance(results, tuple) else (results,)
        devices = iter(device for device in private.gradient_devices(node) if device is not None)
        wanted = [next(devices) if needed else None for needed in node.needs_input_grad]
        moved = [
            each.to(device) if device and each is not None else each
            for each, device in zip(results, wanted, strict=False)
        ]
        return (*moved, *results[len(moved) :])

    for name in private.CUSTOM_BACKWARD_METHODS:
        setattr(node, name, functools.partial(apply, getattr(type(node), name)))


_PATCHES = [
    private.refusing_checkpoints(private.EAGER_CHECKPOINTS, lambda: _resumer(repeats_forward=True))
    if private.EAGER_CHECKPOINTS.problem
    else (private.CheckpointFrame, "__init__", _checkpoint_init),
    (private.CustomFunctionNode, "__init__", _function_init),
]
