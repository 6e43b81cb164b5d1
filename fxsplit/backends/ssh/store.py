"""Reads weights on the host. Under ``fxsplit serve``, they stay on their device for later clients."""

from __future__ import annotations

import os
import threading

import torch

from fxsplit._compat import torch_private as private
from fxsplit.backends.ssh.greeting import running_server
from fxsplit.devices import Device
from fxsplit.weights.checkpoints import Checkpoint
from fxsplit.weights.recipes import Recipe

#: By file, key, dtype and device: what tells whether the file has been written since, and the tensor.
_KEPT: dict[tuple[str, str, torch.dtype, torch.device], tuple[tuple[int, ...], torch.Tensor]] = {}
_KEEPING = threading.Lock()


def open_checkpoint(device: Device, source: str) -> Checkpoint:
    return Checkpoint.open(source)


def make(device: Device, checkpoint: Checkpoint, recipe: Recipe, dtype: torch.dtype) -> torch.Tensor:
    def load() -> torch.Tensor:
        return checkpoint.make(recipe).to(device.location, dtype, copy=True).contiguous()

    if (key := recipe.key) is None or (server := running_server()) is None or server.pid != os.getpid():
        return load()
    file = os.path.realpath(checkpoint.tensors[key].file)
    status, name = os.stat(file), (file, key, dtype, device.location)
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with _KEEPING:
        if name not in _KEPT or _KEPT[name][0] != stamp:
            _KEPT.pop(name, None)
            _KEPT[name] = stamp, load()
        # Clients share the memory of frozen weights. The first write to one gives the writer its own copy.
        return private.copy_on_write(_KEPT[name][1])


def kept_bytes(location: torch.device) -> int:
    """The memory of the kept weights. It counts as free, since a client that loads the same ones shares it."""
    return sum(tensor.nbytes for name, (_, tensor) in _KEPT.copy().items() if name[-1] == location)
