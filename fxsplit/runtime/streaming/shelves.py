"""Where on the host each streamed weight lives: in pinned memory, in ordinary memory, or in its file."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxsplit.weights.origins import FileOrigin, check_file_of, is_in_file


class Shelf(enum.Enum):
    """From the fastest to load to the one that needs the least memory."""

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
        """Hold as much in memory as ``room_bytes`` allows, and pin as much of that as it allows too.

        Args:
            origins: Those of the weights that may stay in their files.
            repin: Whether to pin weights that are on the host already, or that come from a file.
        """
        chosen = dict.fromkeys(weights, Shelf.PAGEABLE)
        room_bytes -= sum(each.nbytes for each in weights if each not in origins)
        # A weight that changes its shelf is on both for a moment.
        room_bytes -= max(each.nbytes for each in weights)
        for weight in sorted(filter(origins.__contains__, weights), key=is_in_file):
            if weight.nbytes <= room_bytes:
                room_bytes -= weight.nbytes
            else:
                chosen[weight] = Shelf.FILE
        for weight in weights:
            # CUDA's allocator of pinned memory rounds each block up to a power of two.
            padding_bytes = (1 << (weight.nbytes - 1).bit_length()) - weight.nbytes
            may_pin = not weight.is_cpu or (repin and not _is_shared(weight))
            if chosen[weight] is Shelf.PAGEABLE and may_pin and padding_bytes <= max(room_bytes, 0):
                chosen[weight], room_bytes = Shelf.PINNED, room_bytes - padding_bytes
        return cls(chosen, origins)

    def values_for(self, weight: Tensor) -> Tensor:
        """The values of ``weight`` on its shelf. A weight that differs from its file stays in memory."""
        shelf, values = self.chosen.get(weight, Shelf.PAGEABLE), weight.data
        if shelf is Shelf.FILE:
            if is_in_file(values):
                return values
            values, view = values.cpu(), self.origins[weight].view()
            return view if torch.equal(values, view) else values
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

    def put(self, weight: Tensor) -> None:
        with torch.inference_mode(weight.is_inference()):
            weight.data = self.values_for(weight)


def _is_shared(weight: Tensor) -> bool:
    """Other processes expect to see changes to shared memory."""
    return not is_in_file(weight) and weight.is_shared()
