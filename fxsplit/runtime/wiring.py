"""A pipeline's stages and the numbered values that connect them. Its inputs are values 0, 1, 2 and so on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.fx import GraphModule

from cost_models.schedule import StageCost
from fxsplit.devices import Device
from fxsplit.runtime.context import Context


@dataclass(frozen=True)
class Axis:
    """Where a tensor's samples are: dimension ``dim`` is ``outer`` runs of them. ``outer`` is a size's formula."""

    dim: int
    outer: str = "1"

    def split(self, tensor: torch.Tensor, context: Context) -> Sequence[torch.Tensor]:
        outer = context.size(self.outer)
        inner = tensor.shape[self.dim] // (outer * sum(context.rows))
        parts = tensor.unflatten(self.dim, (outer, -1)).split([inner * rows for rows in context.rows], self.dim + 1)
        return [part.flatten(self.dim, self.dim + 1) for part in parts]

    def join(self, parts: Sequence[torch.Tensor], context: Context) -> torch.Tensor:
        outer = context.size(self.outer)
        if outer == 1:
            return torch.cat(list(parts), self.dim)
        return torch.cat([part.unflatten(self.dim, (outer, -1)) for part in parts], self.dim + 1).flatten(
            self.dim, self.dim + 1
        )


@dataclass(frozen=True)
class Stage:
    """``graph`` takes a context and the values ``inputs``, and returns the values ``outputs``."""

    device: Device
    graph: torch.nn.Module
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Result:
    """A value whose micro-batches are put together on ``device``.

    Attributes:
        shape: That of the whole, as formulas.
        order: Its dimensions as the unsplit model lays them out in memory, the outermost first.
        tower: Results of different towers share no op that has a gradient, so each may have a backward of its own.
    """

    value: int
    axis: Axis
    device: torch.device
    shape: tuple[str, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    tower: int

    def join(self, parts: Sequence[torch.Tensor], context: Context) -> torch.Tensor:
        """The whole, with the strides that the caller's ``view`` may count on."""
        if list(self.order) == sorted(self.order):
            return self.axis.join(parts, context).contiguous()
        axis = replace(self.axis, dim=self.order.index(self.axis.dim))
        whole = axis.join([part.permute(self.order) for part in parts], context).contiguous()
        return whole.permute([self.order.index(dim) for dim in range(len(self.order))])


@dataclass(frozen=True)
class Wiring:
    """``feeds`` says how each input is divided; None means that every micro-batch reads all of it."""

    stages: tuple[Stage, ...]
    feeds: tuple[Axis | None, ...]
    results: tuple[Result, ...]
    costs: tuple[StageCost, ...]

    @cached_property
    def readers(self) -> dict[int, dict[int, torch.device]]:
        """For each value, who reads it and where. A reader is a stage's index, or -1 for the pipeline's caller."""
        readers: dict[int, dict[int, torch.device]] = {}
        for index, stage in enumerate(self.stages):
            for value in stage.inputs:
                readers.setdefault(value, {})[index] = stage.device.location
        for result in self.results:
            readers.setdefault(result.value, {})[-1] = result.device
        return readers

    @cached_property
    def destinations(self) -> dict[int, Counter[torch.device]]:
        """For each value, how many readers it has on each device."""
        return {value: Counter(readers.values()) for value, readers in self.readers.items()}

    @cached_property
    def locations(self) -> frozenset[torch.device]:
        return frozenset(device for readers in self.readers.values() for device in readers.values())

    @cached_property
    def draws_on_cpu(self) -> bool:
        modules = (module for stage in self.stages if stage.device.threads for module in stage.graph.modules())
        return any(
            node.target == "draw" for each in modules if isinstance(each, GraphModule) for node in each.graph.nodes
        )
