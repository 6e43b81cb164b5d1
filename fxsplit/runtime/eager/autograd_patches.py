"""Keeps an eager model's checkpoints and custom autograd functions working across devices.

The function mode that moves operands does not see a custom function's ``apply``, and it is off by the time that
backward recomputes a checkpoint or runs such a function. Torch has no public hook for these, so they are wrapped while
any eager call runs. On other threads the wrappers only call the originals.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.owners import is_framework
from fxsplit.interrupts import Patch

#: Runs a function as if at a certain point of an eager call. Given True, it also draws that point's random numbers.
Resume = Callable[[Callable[[], Any], bool], Any]


class RunningCall(Protocol):
    """What the wrappers need of an ``EagerCall``."""

    def resumer(self, *, repeats_forward: bool) -> Resume | None: ...

    def begin_function(self, function: type) -> None: ...

    def apply_function(self, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Running(threading.local):
    call: RunningCall | None = None


#: The eager call that each thread is in.
RUNNING = _Running()


def _resumer(*, repeats_forward: bool) -> Resume | None:
    return None if RUNNING.call is None else RUNNING.call.resumer(repeats_forward=repeats_forward)


_plain_checkpoint_init = private.CheckpointFrame.__init__


def _checkpoint_init(frame: Any, *args: Any, **kwargs: Any) -> None:
    _plain_checkpoint_init(frame, *args, **kwargs)
    if (resume := _resumer(repeats_forward=True)) is not None:
        recompute, same_draws = frame.recompute_fn, _preserves_random_state(frame.recompute_fn)
        frame.recompute_fn = lambda *args, **kwargs: resume(functools.partial(recompute, *args, **kwargs), same_draws)


def _preserves_random_state(recompute: Any) -> bool:
    """Generators are shared with other threads, so they are set back only where the checkpoint does that too."""
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    return "preserve_rng_state" not in cells or cells["preserve_rng_state"].cell_contents


def _begin(function: type) -> None:
    if RUNNING.call is not None and not is_framework(function.__module__):
        RUNNING.call.begin_function(function)


def _function_init(node: Any) -> None:
    function = getattr(node, "_forward_cls", type(node))
    is_checkpoint = function is private.CheckpointFunction
    if (resume := _resumer(repeats_forward=is_checkpoint)) is None:
        return
    weak = weakref.ref(node)
    _begin(function)

    def backward(method: Callable[..., Any], *args: Any) -> Any:
        _begin(function)
        return method(*args)

    def apply(method: Callable[..., Any], *gradients: Any) -> Any:
        node: Any = weak()
        results = resume(
            functools.partial(backward, method, node, *gradients), is_checkpoint and node.preserve_rng_state
        )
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


_plain_apply = vars(torch.autograd.Function)["apply"]


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    apply = _plain_apply.__get__(None, function)
    # torch's functions, such as the checkpoint's, and fxsplit's are meant to span devices.
    if RUNNING.call is None or is_framework(function.__module__):
        return apply(*args, **kwargs)
    return RUNNING.call.apply_function(apply, args, kwargs)


PATCHES: list[Patch] = [
    (torch.autograd.Function, "apply", classmethod(_apply)),
    private.refusing_checkpoints(private.EAGER_CHECKPOINTS, lambda: _resumer(repeats_forward=True))
    if private.EAGER_CHECKPOINTS.problem
    else (private.CheckpointFrame, "__init__", _checkpoint_init),
    (private.CustomFunctionNode, "__init__", _function_init),
]
