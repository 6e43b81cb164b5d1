"""Copies that stand in for a tensor on another device, and how writes reach both.

On one device, ``x.to(y.device)`` is ``x`` itself, and a write to either changes both. In a split model it is a
copy. Each such copy is linked to its original, and after a write to one of them the other is brought up to date.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxsplit._compat import torch_private as private
from fxsplit.runtime.transfers import transfer


class Copies:
    """The copies that one eager call has made."""

    def __init__(self) -> None:
        #: The original of each linked copy. This is empty unless the model's own code holds such a copy.
        self.links = WeakIdKeyDictionary()
        #: For each tensor, its copies, each with the versions that the two must have for it to be used again.
        self._reusable = WeakIdKeyDictionary()
        self._kept = WeakIdKeyDictionary()

    def bring(self, tensor: Tensor, device: torch.device) -> Tensor:
        """``tensor`` on ``device``. A mask or a residual that many ops read is copied once."""
        if torch.is_inference_mode_enabled():
            # An inference tensor would not count the writes to it.
            with torch.inference_mode(False), torch.no_grad():
                return transfer(tensor, device)
        if (version := private.version(tensor)) < 0:
            return transfer(tensor, device)
        known, key = self._reusable.setdefault(tensor, {}), (device, torch.is_grad_enabled() and tensor.requires_grad)
        copy, versions = known.get(key, (None, None))
        if copy is None or versions != (version, private.version(copy)):
            copy = transfer(tensor, device)
            known[key] = copy, (version, private.version(copy))
        return copy

    def link(self, original: Tensor, copy: Tensor) -> None:
        """From now on, a write to either tensor, or to a view of it, also changes the other."""
        self.forget_copies_of([original])
        self.links[copy] = original

    def lasting_links(self) -> list[tuple[Tensor, weakref.ref[Tensor]]]:
        """The originals and copies that backward code may still write to. Activations are left to be freed."""
        return [(original, weakref.ref(copy)) for copy, original in self.links.items() if not original.requires_grad]

    def keep_link_for(self, alias: Tensor, tensor: Tensor) -> None:
        """Keep ``tensor``, and so its link, alive as long as its detached ``alias``. A view does that by itself."""
        if self.links and storage_of(tensor) in map(storage_of, self.links):
            self._kept[alias] = tensor

    def spread_write(self, written: Tensor, *, differentiable: bool, via: Tensor | None = None) -> None:
        """Repeat a write to ``written`` in the tensors that are linked to its memory, but for the copy ``via``."""
        storage = storage_of(written)
        self.forget_copies_of([written])
        for copy, original in list(self.links.items()) if self.links and storage is not None else ():
            # An op such as ``unsqueeze_`` changes the shape of only one of them, and no values.
            if copy is not via and copy.shape == original.shape and storage in map(storage_of, (copy, original)):
                source, target = (copy, original) if storage == storage_of(copy) else (original, copy)
                overwrite(target, source, differentiable=differentiable)
                self.spread_write(target, differentiable=differentiable, via=copy)

    def forget_copies_of(self, tensors: Iterable[Tensor]) -> None:
        """Drop the cached copies of ``tensors``, after a write that versions do not show, as through ``.data``."""
        if self._reusable:
            storages = set(map(storage_of, tensors))
            for original in [each for each in self._reusable if storage_of(each) in storages]:
                del self._reusable[original]

    def clear(self) -> None:
        for table in (self.links, self._reusable, self._kept):
            table.clear()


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
