"""Copies that stand in for a tensor on another device, and how writes reach both.

On one device, ``x.to(y.device)`` is ``x`` itself, and a write to either changes both. In a split model it is a
copy. Each such copy is linked to its original, and after a write to one of them the other is brought up to date.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.runtime.transfers import transfer


@dataclass(frozen=True, eq=False)
class _Link:
    original: Tensor
    copy: weakref.ref[Tensor]
    original_storage: int | None
    copy_storage: int | None


@dataclass(frozen=True)
class _Reusable:
    """A cached copy. It is valid while both tensors are at ``versions``, and is dropped when the original dies."""

    original: weakref.ref[Tensor]
    original_storage: int | None
    copy: Tensor
    versions: tuple[int, int]


class Copies:
    """The copies that one eager call has made."""

    def __init__(self) -> None:
        #: A link lasts as long as its copy, so this is empty unless the model's own code holds one.
        self.links: dict[weakref.ref[Tensor], _Link] = {}
        self._reusable: dict[tuple[int, torch.device, bool], _Reusable] = {}
        self._kept: dict[weakref.ref[Tensor], Tensor] = {}

    def bring(self, tensor: Tensor, device: torch.device) -> Tensor:
        """``tensor`` on ``device``. A mask or a residual that many ops read is copied once."""
        if torch.is_inference_mode_enabled():
            # An inference tensor would not count the writes to it.
            with torch.inference_mode(False), torch.no_grad():
                return transfer(tensor, device)
        key, version = (id(tensor), device, torch.is_grad_enabled() and tensor.requires_grad), private.version(tensor)
        if version < 0:
            return transfer(tensor, device)
        known = self._reusable.get(key)
        if known is None or known.versions != (version, private.version(known.copy)):
            copy, reusable = transfer(tensor, device), self._reusable
            original = weakref.ref(tensor, lambda _: reusable.pop(key, None))
            known = reusable[key] = _Reusable(original, storage_of(tensor), copy, (version, private.version(copy)))
        return known.copy

    def link(self, original: Tensor, copy: Tensor) -> None:
        """From now on, a write to either tensor, or to a view of it, also changes the other."""
        self.forget_copies_of([original])
        weak, links = _IdentityRef(copy, lambda weak: links.pop(weak, None)), self.links
        links[weak] = _Link(original, weak, storage_of(original), storage_of(copy))

    def lasting_links(self) -> list[tuple[Tensor, weakref.ref[Tensor]]]:
        """The originals and copies that backward code may still write to. Activations are left to be freed."""
        return [(link.original, link.copy) for link in list(self.links.values()) if not link.original.requires_grad]

    def keep_link_for(self, alias: Tensor, tensor: Tensor) -> None:
        """Keep ``tensor``, and so its link, alive as long as its detached ``alias``. A view does that by itself."""
        if any(link.copy_storage == storage_of(tensor) for link in list(self.links.values())):
            kept = self._kept
            kept[_IdentityRef(alias, lambda weak: kept.pop(weak, None))] = tensor

    def spread_write(self, written: Tensor, *, differentiable: bool, via: _Link | None = None) -> None:
        """Repeat a write to ``written`` in the tensors that are linked to its memory."""
        storage = storage_of(written)
        self.forget_copies_of([written])
        for link in list(self.links.values()) if storage is not None else ():
            copy = link.copy()
            # An op such as ``unsqueeze_`` changes the shape of only one of them, and no values.
            if link is via or copy is None or copy.shape != link.original.shape:
                continue
            if storage in (link.copy_storage, link.original_storage):
                source, target = (copy, link.original) if storage == link.copy_storage else (link.original, copy)
                overwrite(target, source, differentiable=differentiable)
                self.spread_write(target, differentiable=differentiable, via=link)

    def forget_copies_of(self, tensors: Iterable[Tensor]) -> None:
        """Drop the cached copies of ``tensors``, after a write that versions do not show, as through ``.data``."""
        storages = set(map(storage_of, tensors)) if self._reusable else ()
        for key in [key for key, known in list(self._reusable.items()) if known.original_storage in storages]:
            self._reusable.pop(key, None)

    def clear(self) -> None:
        self.links.clear()
        self._reusable.clear()
        self._kept.clear()


def overwrite(target: Tensor, source: Tensor, *, differentiable: bool) -> None:
    """Give ``target`` the values of ``source``, and if ``differentiable`` its gradient history too."""
    if not differentiable:
        target, source = target.data, source.detach()
    # An expanded dimension holds one value, and cannot be written as a whole.
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once].copy_(source[once])


def storage_of(tensor: Tensor) -> int | None:
    """The identity of a tensor's storage. Sparse tensors and those under a transform have none."""
    try:
        return private.storage_id(tensor)
    except NotImplementedError:
        return None


class _IdentityRef(weakref.ref[Tensor]):
    """A weak reference that can be a key: ordinary ones compare their tensors, element by element."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__
