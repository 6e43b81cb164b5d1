"""What a step keeps on a device, by kind."""

from __future__ import annotations

from dataclasses import dataclass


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
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    update: int = 0
    activations: int = 0
    cache: int = 0
    transient: int = 0

    def __add__(self, other: Memory) -> Memory:
        return Memory(
            self.weights + other.weights,
            self.gradients + other.gradients,
            self.optimizer + other.optimizer,
            self.update + other.update,
            self.activations + other.activations,
            self.cache + other.cache,
            max(self.transient, other.transient),
        )

    @property
    def peak_bytes(self) -> int:
        lasting = self.weights + self.gradients + self.optimizer + self.cache
        return lasting + max(self.activations + self.transient, self.update)
