"""Copies with another machine at either end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.backends.ssh.stream import stream_at
from fxsplit.backends.ssh.tensor import RemoteTensor, download, upload


@dataclass(frozen=True)
class Delivery:
    """A tensor that may still be on its way. The wait for it is left to ``open``, so that the sender can go on."""

    open: Callable[[], torch.Tensor]


def send(tensor: torch.Tensor, location: torch.device) -> Delivery:
    target = stream_at(location)
    if target and not (isinstance(tensor, RemoteTensor) and tensor.handle.stream.connection is not target.connection):
        there = upload(tensor, target)
        return Delivery(lambda: there)
    assert isinstance(tensor, RemoteTensor)
    arrival = download(tensor)
    return Delivery(functools.cache(lambda: upload(arrival(), target) if target else arrival().to(location)))


def transfer(tensor: torch.Tensor, location: torch.device) -> torch.Tensor:
    return tensor if tensor.device == location else _Transfer.apply(tensor, location)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, location: torch.device) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.source = tensor.device
        return send(tensor, location).open()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None, None
        is_remote = isinstance(gradient, RemoteTensor) or stream_at(ctx.source)
        return transfer(gradient, ctx.source) if is_remote else gradient.to(ctx.source), None
