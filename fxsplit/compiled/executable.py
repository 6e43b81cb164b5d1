"""A captured program, placed by a plan and ready to call."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit import torch_private as private
from fxsplit.capture.cache import Entry
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import describe
from fxsplit.capture.sizes import read_sizes
from fxsplit.compiled.returned import protect
from fxsplit.errors import warn
from fxsplit.lower.partition import partition
from fxsplit.lower.program import Target, bypassed_results, lower, lower_interleaved
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching
from fxsplit.passes.linearity import can_interleave
from fxsplit.passes.simplify import simplified
from fxsplit.plans import Plan
from fxsplit.runtime.batch import Batch
from fxsplit.solve import evaluate


class Executable:
    """Each form of the program is lowered when it is first needed."""

    def __init__(
        self, entry: Entry, plan: Plan, options: Options, inputs: Inputs, output_device: torch.device | None
    ) -> None:
        assert entry.program is not None
        program, self._redo = simplified(entry.program), entry.redo
        places = partition(program, plan, options.devices, options.keep_together)
        constants = {
            str(node.target): program.tensors[str(node.target)].to(places[next(iter(node.users))].device.location)
            for node in program.graph.find_nodes(op="get_attr")
            if node.target in program.constants
        }
        self.program = dataclasses.replace(program, tensors={**program.tensors, **constants})
        stage_costs = evaluate(plan.solution.problem, plan.solution.stages).stage_costs
        self.target = Target(places, [tensor.device for tensor in inputs.tensors], output_device, stage_costs)
        self._tensors = [self.program.tensors[str(node.target)] for node in program.graph.find_nodes(op="get_attr")]
        self._is_forced = options.microbatches is not None
        self._count = options.microbatches or plan.solution.problem.microbatches

    def prepare(self, inputs: Inputs, *, train: bool = False) -> Batch:
        """Find a call's sizes and micro-batches, and lower the form that it needs. Nothing of the call happens yet."""
        batch = self._batch(inputs)
        if len(batch.rows) == 1:
            _ = self._unpipelined
        elif not (train and self._interleaved):
            _ = self._pipelined
        return batch

    def _batch(self, inputs: Inputs) -> Batch:
        batch = Batch(read_sizes(self.program.symbols, *inputs.tensors))
        # Hooks on saved tensors, such as an outer checkpoint's, expect one autograd graph on one thread.
        if (
            self._count == 1
            or inputs.is_decoding
            or not self._batching.divisions
            or private.saved_tensor_hooks() is not None
        ):
            return batch
        return batch.divided(self._batching.size, self._count)

    def __call__(self, batch: Batch, inputs: Inputs) -> Any:
        if self._redo is not None:
            self._redo(*inputs.tensors)
        module, bypassed = self._pipelined if len(batch.rows) > 1 else self._unpipelined
        # Autocast's casts are nodes of the graph.
        with private.without_autocast():
            leaves = module.forward(batch, *inputs.tensors, *self._tensors)
        for index, copies in bypassed.items():
            protect(leaves[index], [leaves[copy] for copy in copies])
        return self.program.results.build(leaves, inputs.carriers)

    def train(self, batch: Batch, inputs: Inputs) -> torch.Tensor:
        """Run a program that returns a loss, forward and backward."""
        with private.without_autocast():
            if len(batch.rows) > 1 and self._interleaved is not None:
                if self._redo is not None:
                    self._redo(*inputs.tensors)
                return self._interleaved.forward(batch, *inputs.tensors, *self._tensors)
            loss = self(batch, inputs)
            loss.backward()
            return loss.detach()

    @cached_property
    def _batching(self) -> Batching:
        batching = find_batching(self.program)
        places = self.target.places
        if (
            self._is_forced
            and batching.mixing
            and places[batching.mixing].stage < max(each.stage for each in places.values())
        ):
            warn(
                f"microbatches={self._count} gains little: {describe(batching.mixing)} can mix samples, so it runs "
                "on the whole batch and empties the pipeline. The results are exact."
            )
        # A lesser phase within one stage has nothing to overlap with.
        stages: dict[int, set[int]] = {}
        for node in batching.divisions:
            stages.setdefault(batching.phase(node), set()).add(places[node].stage)
        idle = {
            node for node in batching.divisions if len(stages[batching.phase(node)]) == 1 and not batching.is_main(node)
        }
        return find_batching(self.program, idle) if idle else batching

    @cached_property
    def _unpipelined(self) -> tuple[GraphModule, dict[int, list[int]]]:
        return lower(self.program, self.target, Batching()), bypassed_results(self.program, self.target, Batching())

    @cached_property
    def _pipelined(self) -> tuple[GraphModule, dict[int, list[int]]]:
        return lower(self.program, self.target, self._batching), bypassed_results(
            self.program, self.target, self._batching
        )

    @cached_property
    def _interleaved(self) -> GraphModule | None:
        if not can_interleave(self.program, self._batching):
            return None
        return lower_interleaved(self.program, self.target, self._batching)
