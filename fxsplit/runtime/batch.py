"""The sizes of one call, and how its tensors are cut into micro-batches and joined again."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.program import info
from fxsplit.capture.sizes import evaluate, source_of
from fxsplit.passes.placements import PART, START, Extent, Placement, Share

_source_of = functools.lru_cache(maxsize=4096)(source_of)


@dataclass(frozen=True)
class Batch:
    """One call's sizes and micro-batches.

    Attributes:
        sizes: This call's value for each of the program's symbolic sizes.
        rows: The number of samples in each micro-batch, or of each sample's tokens.
        along_tokens: Which of the two ``rows`` counts.
        is_sharded: Whether the plan's groups of devices work together. Otherwise each op runs where its weights are.
        fewest: For each pipeline whose masks made it join some parts, how many it ran.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    rows: tuple[int, ...] = (1,)
    along_tokens: bool = False
    is_sharded: bool = False
    fewest: list[int] = field(default_factory=list)

    @property
    def microbatches(self) -> int:
        """The fewest that any of the call's pipelines has run."""
        return min([len(self.rows), *self.fewest])

    def joined(self, rows: tuple[int, ...]) -> Batch:
        """The same call, in which one pipeline runs these larger micro-batches."""
        self.fewest.append(len(rows))
        return replace(self, rows=rows)

    def during(self, microbatch: int) -> Batch:
        """The same call, with values for the sizes that differ between micro-batches."""
        own = {PART.name: self.rows[microbatch], START.name: sum(self.rows[:microbatch])}
        return Batch({**self.sizes, **own}, self.rows, self.along_tokens)

    def divided(self, samples: Any, count: int) -> Batch:
        """The same call in at most ``count`` micro-batches, as equal as can be. ``samples`` may be a formula."""
        samples = self.size(samples)
        count = min(count, samples)
        return replace(self, rows=tuple(samples // count + (part < samples % count) for part in range(count)))

    def size(self, formula: Any) -> Any:
        """The value of a formula in the symbolic sizes. Anything else is returned as it is."""
        return evaluate(_source_of(formula), self.sizes) if isinstance(formula, sympy.Basic) else formula

    def shape(self, node: Node, placement: Placement | None = None, microbatch: int = 0) -> list[int]:
        """The shape of a node's tensor: the whole, or what one micro-batch has of it in ``placement``."""
        whole, start = [int(self.size(size)) for size in info(node).shape], sum(self.rows[:microbatch])
        extent = Extent(start, start + self.rows[microbatch], sum(self.rows))
        return placement.shape(whole, extent) if placement else whole

    def split(self, tensor: torch.Tensor, share: Share) -> list[torch.Tensor]:
        if len(self.rows) == 1:
            return [tensor]
        dim, outer = share.dim, self.size(share.outer)
        inner = tensor.shape[dim] // (outer * sum(self.rows))
        parts = tensor.unflatten(dim, (outer, -1)).split([inner * rows for rows in self.rows], dim + 1)
        return [part.flatten(dim, dim + 1) for part in parts]

    def join(self, parts: Sequence[torch.Tensor], share: Share) -> torch.Tensor:
        if len(parts) == 1:
            return parts[0]
        dim, outer = share.dim, self.size(share.outer)
        if outer == 1:
            return torch.cat(list(parts), dim)
        return torch.cat([part.unflatten(dim, (outer, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)
