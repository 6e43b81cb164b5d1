"""Where on the host each streamed weight lives: in pinned memory, in ordinary memory, or in its file."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxsplit.integrations.quantized import inner_tensors, streamed_bytes
from fxsplit.weights.origins import FileOrigin, check_file_of, is_in_file


class Shelf(enum.Enum):
    """A kind of host memory. They are listed from the fastest to load from to the one that takes the least RAM."""

    PINNED = enum.auto()
    PAGEABLE = enum.auto()
    FILE = enum.auto()


@dataclass(frozen=True)
class Shelves:
    """The shelf of each streamed weight. Any other tensor on the host belongs in ordinary memory."""

    chosen: Mapping[Tensor, Shelf] = field(default_factory=dict)
    origins: Mapping[Tensor, FileOrigin] = field(default_factory=dict)

    @classmethod
    def within(
        cls, room_bytes: int, weights: Sequence[Tensor], origins: Mapping[Tensor, FileOrigin], *, repin: bool
    ) -> Shelves:
        """Keep as many weights in RAM as ``room_bytes`` allows, and pin as many of those as still fit.

        Args:
            origins: The file of each weight that may stay in it.
            repin: Whether to pin weights that are on the host already, or that come from a file.
        """
        chosen = dict.fromkeys(weights, Shelf.PAGEABLE)
        sizes = {weight: streamed_bytes(weight) for weight in weights}
        room_bytes -= sum(sizes[each] for each in weights if each not in origins)
        # A weight that changes its shelf is on both for a moment.
        room_bytes -= max(sizes.values())
        for weight in sorted(filter(origins.__contains__, weights), key=is_in_file):
            if sizes[weight] <= room_bytes:
                room_bytes -= sizes[weight]
            else:
                chosen[weight] = Shelf.FILE
        for weight in weights:
            # CUDA's allocator of pinned memory rounds each block up to a power of two.
            padding_bytes = (1 << (sizes[weight] - 1).bit_length()) - sizes[weight]
            may_pin = not weight.is_cpu or (repin and not _is_shared(weight))
            if chosen[weight] is Shelf.PAGEABLE and may_pin and padding_bytes <= max(room_bytes, 0):
                chosen[weight], room_bytes = Shelf.PINNED, room_bytes - padding_bytes
        return cls(chosen, origins)

    def shelved(self, weight: Tensor, values: Tensor) -> Tensor:
        """``values``, which belong to ``weight``, on its shelf. If they differ from its file, they stay in RAM."""
        shelf = self.chosen.get(weight, Shelf.PAGEABLE)
        if shelf is Shelf.FILE:
            if is_in_file(values):
                return values
            values, view = values.cpu(), self.origins[weight].view()
            return view if values.shape == view.shape and torch.equal(values, view) else values
        is_in_memory = values.is_cpu and not is_in_file(values)
        if is_in_memory and (shelf is Shelf.PAGEABLE or values.is_pinned()):
            return values
        try:
            copy = torch.empty_like(values, device="cpu", pin_memory=shelf is Shelf.PINNED)
        except RuntimeError:  # The system will pin no more, which costs only speed.
            if is_in_memory:
                return values
            copy = torch.empty_like(values, device="cpu")
        check_file_of(values)
        return copy.copy_(values)


def _is_shared(weight: Tensor) -> bool:
    """Other processes expect to see changes to shared memory."""
    return not is_in_file(weight) and any(each.is_shared() for each in inner_tensors(weight))
