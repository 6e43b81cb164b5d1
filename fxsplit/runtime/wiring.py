"""A pipeline's stages and the numbered values that connect them. Its inputs are values 0, 1, 2 and so on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch.fx import Node

from cost_models.schedule import StageCost
from fxsplit.capture.program import info
from fxsplit.devices import Device
from fxsplit.passes.placements import Share
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.stage_graph import StageFunction
from fxsplit.runtime.transfers import transfer

#: Stands for the pipeline's caller among the readers of a value. The others are stages' indices.
CALLER = -1


@dataclass(frozen=True)
class WiredStage:
    """A stage, with the numbers of the values that it takes and returns.

    Attributes:
        carried: How many more tensors it takes and returns, which it passes from one micro-batch to the next.
    """

    device: Device
    run: StageFunction
    ops: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    carried: int = 0


@dataclass(frozen=True)
class Result:
    """A value whose micro-batches are joined on ``device``, and returned.

    Attributes:
        component: Results of different components share no op that has a gradient, so each may have its own backward.
        earlier: The indices of the nearest other results that its gradient flows to.
    """

    value: int
    node: Node
    share: Share
    device: torch.device
    component: int
    earlier: tuple[int, ...]

    @property
    def requires_grad(self) -> bool:
        return info(self.node).requires_grad

    def join(self, parts: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor:
        """The micro-batches as one tensor, with the unsplit model's strides, which a ``view`` may need."""
        order = self._order
        if order == sorted(order):
            return batch.join(parts, self.share).contiguous()
        share = replace(self.share, dim=order.index(self.share.dim))
        whole = batch.join([part.permute(order) for part in parts], share).contiguous()
        return whole.permute([order.index(dim) for dim in range(len(order))])

    def gather(self, parts: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor:
        """Like ``join``, for parts that are still where they were computed. This is differentiable."""
        return self.join([transfer(part, self.device) for part in parts], batch)

    @cached_property
    def _order(self) -> list[int]:
        """The dimensions, from the outermost in memory. Those that are expanded or of size 1 stay in place."""
        tensor = info(self.node)
        stored = [dim for dim, size in enumerate(tensor.example) if size > 1 and tensor.stride[dim]]
        moved = dict(zip(stored, sorted(stored, key=lambda dim: -tensor.stride[dim]), strict=True))
        return [moved.get(dim, dim) for dim in range(len(tensor.example))]


@dataclass(frozen=True)
class Wiring:
    """All that is fixed about a pipeline once it has been lowered.

    Attributes:
        inputs: How each input is divided. None means that it is shared: every micro-batch reads all of it.
        costs: The stages' predicted times and their dependencies, from which the schedule is made.
        dependents: For each input that can get a gradient, the indices of the results that give it one.
        generators: The devices whose own generators the stages may draw from.
        members: The devices of the groups that run its stages.
        written: The inputs that the stages update and never read, such as batch norm's running averages.
        takes_seed: Whether any stage draws from the call's seed instead.
        casts: The shared inputs that their one stage reads in another dtype.
        watched: The shared inputs whose gradients ``weight_gradients`` computes, instead of autograd.
        threaded: The devices whose stages run on a thread of that device's own.
        compiles_on_threads: Whether stages on several threads use ``torch.compile``, which is not thread-safe.
        warm: The kinds of pass that have run once, and so have nothing left to compile.
    """

    stages: tuple[WiredStage, ...]
    inputs: tuple[Share | None, ...]
    results: tuple[Result, ...]
    costs: tuple[StageCost, ...]
    dependents: Mapping[int, frozenset[int]]
    generators: frozenset[torch.device] = frozenset()
    members: frozenset[torch.device] = frozenset()
    written: frozenset[int] = frozenset()
    takes_seed: bool = False
    casts: Mapping[int, torch.dtype] = field(default_factory=dict)
    watched: frozenset[int] = frozenset()
    threaded: frozenset[Device] = frozenset()
    compiles_on_threads: bool = False
    warm: set[Hashable] = field(default_factory=set)

    @cached_property
    def shared(self) -> frozenset[int]:
        return frozenset(value for value, share in enumerate(self.inputs) if share is None)

    @cached_property
    def divided(self) -> dict[int, Share]:
        return {value: share for value, share in enumerate(self.inputs) if share is not None}

    @cached_property
    def readers(self) -> dict[int, dict[int, torch.device]]:
        """For each value, who reads it and where."""
        readers: dict[int, dict[int, torch.device]] = {}
        for index, stage in enumerate(self.stages):
            for value in stage.inputs:
                readers.setdefault(value, {})[index] = stage.device.location
        for result in self.results:
            readers.setdefault(result.value, {})[CALLER] = result.device
        return readers

    @cached_property
    def destinations(self) -> dict[int, Counter[torch.device]]:
        """For each value, how many readers it has on each device."""
        return {value: Counter(readers.values()) for value, readers in self.readers.items()}

    @cached_property
    def carries(self) -> bool:
        """Whether each micro-batch needs the one before it, so that backward must take them last to first."""
        return any(stage.carried for stage in self.stages)

    def locations_with(self, inputs: Sequence[torch.Tensor]) -> frozenset[torch.device]:
        """Every device that a call with these inputs uses."""
        return self._locations.union(inputs[value].device for value in self.divided)

    @cached_property
    def _locations(self) -> frozenset[torch.device]:
        return self.members.union(device for readers in self.readers.values() for device in readers.values())
