"""Keeps the plain tensors that ``state_dict`` hands out equal to the remote ones, as if they shared their memory.

They must be plain, since safetensors and the like read memory. So such a copy and its remote tensor take turns:

    the remote tensor is used  ─▶  what was written to the copy is sent, and the copy's class becomes ``_Watched``
    a watched copy is used     ─▶  it is fetched again if the remote tensor has changed, and becomes plain
"""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxsplit._compat import torch_private as private
from fxsplit.backends.ssh.stream import Handle
from fxsplit.errors import FxsplitError


@dataclass
class _Snapshot:
    """A remote tensor's values on this machine.

    Attributes:
        writes: The remote tensor's count of writes when they were fetched.
        checksum: That of the values which the host knows. It also shows writes through ``.data`` or NumPy.
        version: The values' count of writes when the copies became watched. None while they are plain.
        copies: The aliases of ``values`` that were handed out.
    """

    values: Tensor
    writes: int = 0
    checksum: int = 0
    version: int | None = None
    copies: weakref.WeakSet[Tensor] = field(default_factory=weakref.WeakSet)


_SNAPSHOTS: weakref.WeakKeyDictionary[Handle, _Snapshot] = weakref.WeakKeyDictionary()
#: For each copy, the handle of its remote tensor.
_HANDLES = WeakIdKeyDictionary()


class _Watched(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(each, _Watched):
                    _catch_up(_HANDLES[each])
        return function(*args, **(kwargs or {}))


def hand_out(handle: Handle, fetched: Tensor) -> Tensor:
    """A plain tensor that follows the remote one, whose present values are ``fetched``."""
    snapshot = _SNAPSHOTS.get(handle) or _Snapshot(fetched)
    _make_plain(handle, snapshot, fetched)
    _SNAPSHOTS[handle] = snapshot
    copy = snapshot.values.detach()
    _HANDLES[copy] = handle
    snapshot.copies.add(copy)
    return copy


def in_kept_memory(handle: Handle, fetched: Tensor) -> Tensor:
    """The values of a tensor that returns to this machine, where any copy that was handed out goes on seeing them."""
    return hand_out(handle, fetched).data if handle in _SNAPSHOTS else fetched


def send_writes(handle: Handle) -> None:
    """Call this before each use of a remote tensor."""
    if (snapshot := _SNAPSHOTS.get(handle)) is None:
        return
    if (version := private.version(snapshot.values)) != snapshot.version:
        if (checksum := _checksum(snapshot.values)) != snapshot.checksum:
            if snapshot.writes != handle.owner.writes:
                snapshot.checksum = checksum
                raise FxsplitError(
                    f"A view of a tensor of an earlier state_dict() was written to, but the weight on "
                    f"{handle.stream.address} has changed since. Write to the state_dict's own tensor, or to a clone."
                )
            stream = handle.stream
            stream.drop_prefetched(handle)
            stream.enqueue("op", "aten.copy_.default", (handle.ref, stream.pack(snapshot.values)), {}, None, results=0)
            snapshot.checksum = checksum
        for copy in snapshot.copies:
            copy.__class__ = _Watched
        snapshot.version = version
    if not snapshot.copies:
        _SNAPSHOTS.pop(handle, None)


def _catch_up(handle: Handle) -> None:
    with private.without_any_mode():
        send_writes(handle)
        snapshot = _SNAPSHOTS[handle]
        is_current = snapshot.writes == handle.owner.writes
        _make_plain(handle, snapshot, snapshot.values if is_current else handle.stream.fetch(handle)[0]())


def _make_plain(handle: Handle, snapshot: _Snapshot, present: Tensor) -> None:
    if present is not snapshot.values:
        snapshot.values.data.copy_(present)
    snapshot.checksum, snapshot.writes, snapshot.version = _checksum(present), handle.owner.writes, None
    for copy in snapshot.copies:
        copy.__class__ = Tensor


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)
