"""A stage as the lowering makes it, and as every backend runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from fxsplit.passes.placements import Carry, Share
from fxsplit.runtime.batch import Batch

#: Runs a stage, given its input tensors, the call's batch, the index of a micro-batch and a seed.
StageFunction = Callable[[Sequence[torch.Tensor], Batch, int, int], Sequence[torch.Tensor]]


@dataclass(frozen=True, eq=False)
class StageGraph:
    """Ops of one device, as ``graph(*inputs, *carried, *sizes, seed) -> (*outputs, *carried)``.

    The graph holds no tensor and no state.

    Attributes:
        nodes: The program's ops that it runs. ``inputs`` and ``outputs`` are nodes of the program too.
        buffer_count: How many of the first inputs it updates in place.
        sizes: The formulas whose values it takes after the tensors.
        takes_seed: Whether its last argument is a seed, which decides all of its random numbers.
        shares: Where the samples are in the tensors of which it sees one micro-batch.
        carried: What it takes from its run on the previous micro-batch, and returns for the next.
    """

    graph: GraphModule
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    buffer_count: int
    sizes: tuple[sympy.Basic, ...]
    takes_seed: bool
    outputs: tuple[Node, ...]
    shares: Mapping[Node, Share]
    carried: tuple[Carry, ...] = ()

    def numbers(self, batch: Batch, seed: int, microbatch: int = 0) -> list[Any]:
        """The graph's arguments after the tensors."""
        sizes = map(batch.during(microbatch).size, self.sizes) if self.sizes else ()
        return [*sizes, *([seed] if self.takes_seed else [])]

    def run(self, tensors: Sequence[torch.Tensor], batch: Batch, microbatch: int, seed: int) -> Sequence[torch.Tensor]:
        """Run it in this process. The graph is the same for every micro-batch."""
        return self.graph.forward(*tensors, *self.numbers(batch, seed, microbatch))
