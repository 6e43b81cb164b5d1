"""``weights=`` for a model that spans machines: each machine reads the tensors that it will hold."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from fxsplit.backends.ssh import store
from fxsplit.backends.ssh.relocation import adopt, become
from fxsplit.backends.ssh.stream import Handle, Stream, stream_at
from fxsplit.backends.ssh.tensor import Form, RemoteTensor, check, upload
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import Device
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import with_cleanup
from fxsplit.plans.paths import is_within
from fxsplit.progress import phase, tracked
from fxsplit.weights import Source, Weights
from fxsplit.weights.checkpoints import Checkpoint, Location
from fxsplit.weights.recipes import Recipe

#: How much a host reads before it reports back.
_STRIDE_BYTES = 64 << 20


def open_weights(
    model: nn.Module, source: Source, allowed: Callable[[str], Sequence[Device]]
) -> AbstractContextManager[Weights]:
    """Headers are read here, unless all that a checkpoint has to fill must go to other machines."""

    def open_checkpoint(location: Location) -> Checkpoint:
        paths = [path for path, each in source.items() if each == location] if isinstance(source, Mapping) else [""]
        inside = {name: each for name, each in named_tensors(model) if any(is_within(name, path) for path in paths)}
        empty = [name for name, each in inside.items() if each.is_meta] or inside
        streams = [stream_at(device.location) for name in empty for device in allowed(name)]
        stream = streams[0] if streams and all(streams) else None
        return _open_on(stream, os.fspath(location)) if stream else Checkpoint.open(location)

    return _Spread.open(model, source, open_checkpoint)


class _Spread(Weights):
    def load(self, targets: Mapping[str, torch.device]) -> None:
        tensors = dict(named_tensors(self.model))
        streams = {name: stream for name in targets if name in self and (stream := stream_at(targets[name]))}
        open_on = functools.cache(_open_on)
        filled: dict[str, torch.Tensor] = {}
        unreported_bytes = 0

        def commit() -> None:
            for name, values in filled.items():
                become(tensors[name], values)
            adopt(self.model)

        with torch.inference_mode(False), torch.no_grad():
            for name in tracked("loading weights on other machines", {name: tensors[name].nbytes for name in streams}):
                stream = streams[name]
                if name in self.computed:
                    filled[name] = upload(self.read(name), stream)
                else:
                    filled[name] = self._read_there(
                        name, tensors[name].dtype, open_on(stream, self.stored[name][0].source)
                    )
                unreported_bytes += tensors[name].nbytes
                if unreported_bytes > _STRIDE_BYTES:
                    check([filled[name]])
                    unreported_bytes = 0
            check(filled.values())
            super().load({name: location for name, location in targets.items() if name not in streams})
            with_cleanup(lambda: None, commit)

    def _read_there(self, name: str, dtype: torch.dtype, theirs: _OnHost) -> torch.Tensor:
        ours, recipe = self.stored[name]
        for key in recipe.keys:
            if key not in theirs.tensors or theirs.tensors[key].shape != ours.tensors[key].shape:
                raise FxsplitError(
                    f"The copy of {ours.source} on {theirs.opened.stream.address.host} differs in {key}."
                )
        return theirs.make(recipe, dtype)


@dataclass(frozen=True, kw_only=True)
class _OnHost(Checkpoint):
    """A checkpoint on another machine, whose tensors are made there."""

    opened: Handle

    def make(self, recipe: Recipe, dtype: torch.dtype | None = None) -> torch.Tensor:
        form = Form(recipe.result.shape, dtype or recipe.result.dtype)
        return RemoteTensor(self.opened.stream.apply(store.make, recipe, form.dtype, held=[self.opened]), form)


def _open_on(stream: Stream, source: str) -> _OnHost:
    # A hub name may first have to be downloaded there.
    with phase(f"opening {source} on {stream.address.host}"):
        opened = stream.apply(store.open_checkpoint, source)
        return _OnHost(**vars(stream.fetch(opened)[0]()), opened=opened)
