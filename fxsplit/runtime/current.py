"""Runs work with the right device current, and leaves the calling thread as it was found.

ATen ops select their operands' device themselves. Triton kernels, and many other custom ops, launch on the current
one. Streams and events reselect it when they are done, which on CUDA creates a context on a GPU that may be unused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit.devices import made_current
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import map_tensors


@contextlib.contextmanager
def restored_on_error(devices: Iterable[torch.device]) -> Iterator[None]:
    """If the body fails, put back the current device, the streams of ``devices``, and autograd's modes.

    The context managers that change them cannot do so when Ctrl-C arrives in their own ``__enter__`` or ``__exit__``.
    """
    streams = [torch.accelerator.current_stream(device) for device in devices if device.type != "cpu"]
    index = torch.accelerator.current_device_index() if streams else None
    grad, multithreading = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()
    try:
        yield
    except (Exception, KeyboardInterrupt):  # Not the GeneratorExit of a later garbage collection.
        for stream in streams:
            torch.accelerator.set_stream(stream)
        if index is not None:
            private.return_to_device(index)
        torch.set_grad_enabled(grad)
        torch.autograd.set_multithreading_enabled(multithreading)
        raise


def on_device(device: torch.device, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run ``op`` with ``device`` current. Autograd does the same for its backward."""
    if device.type == "cpu" or device.index == torch.accelerator.current_device_index():
        return op(*args, **kwargs)
    with restored_on_error([device]), made_current(device):
        return op(*args, **kwargs)


def placed(op: Callable[..., Any], device: torch.device, other: torch.device | None) -> Callable[..., Any]:
    """``op`` as a function that runs on ``device``, or on ``other`` if ``device`` has no kernel for its operands."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return on_device(device, op, *args, **kwargs)
        except NotImplementedError:
            if other is None:
                raise
        args, kwargs = map_tensors(lambda tensor: transfer(tensor, other), (args, kwargs))
        result = on_device(other, op, *args, **kwargs | ({"device": other} if "device" in kwargs else {}))
        return map_tensors(lambda tensor: transfer(tensor, device), result)

    return run


def autocasting(op: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """``op`` as a function that runs under autocast. This is for composite ops, whose casts are not in the graph."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return op(*args, **kwargs)

    return run
