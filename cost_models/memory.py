"""What a step keeps on a device, by kind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Memory:
    """Bytes held by a part of a model, for the whole batch.

    Attributes:
        weights: Parameters and buffers.
        gradients: One for each trainable parameter.
        optimizer: The optimizer's lasting state.
        update: The optimizer's temporaries, which exist only once the activations are gone.
        activations: Tensors saved for backward, autocast's copies and outputs.
        cache: The keys and values that generation keeps.
        transient: The most that one op needs while it runs. Parts take turns, so it does not add up.
        undivided: The part of ``activations`` that ops on the whole batch keep, and so no micro-batch frees.
        copies: The pools of the side streams, which receive micro-batches, and the buffer for streamed weights.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    update: int = 0
    activations: int = 0
    cache: int = 0
    transient: int = 0
    undivided: int = 0
    copies: int = 0

    @staticmethod
    def total(parts: Sequence[Memory]) -> Memory:
        sums = {kind: sum(getattr(part, kind) for part in parts) for kind in _KINDS}
        return Memory(**sums | {"transient": max((part.transient for part in parts), default=0)})

    def __add__(self, other: Memory) -> Memory:
        return Memory(
            self.weights + other.weights,
            self.gradients + other.gradients,
            self.optimizer + other.optimizer,
            self.update + other.update,
            self.activations + other.activations,
            self.cache + other.cache,
            max(self.transient, other.transient),
            self.undivided + other.undivided,
            self.copies + other.copies,
        )

    def __sub__(self, other: Memory) -> Memory:
        return Memory(**{kind: max(getattr(self, kind) - getattr(other, kind), 0) for kind in _KINDS})

    @property
    def lasting_bytes(self) -> int:
        """What is held both while the model runs and while the optimizer does."""
        return self.weights + self.gradients + self.optimizer + self.cache + self.copies

    @property
    def peak_bytes(self) -> int:
        return self.lasting_bytes + max(self.activations + self.transient, self.update)


_KINDS = [field.name for field in fields(Memory)]
