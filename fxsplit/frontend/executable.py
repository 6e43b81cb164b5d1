"""A captured program, placed by a plan and ready to call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.program_cache import Entry
from fxsplit.capture.sizes import read_sizes
from fxsplit.frontend.cache_results import Repetition, with_lazy_cache, write_back
from fxsplit.frontend.microbatches import Divider
from fxsplit.lower.compilation import with_compilers
from fxsplit.lower.outer_graph import Target, bypassed_results, lower, lower_interleaved
from fxsplit.lower.partition import partition
from fxsplit.options import Options
from fxsplit.passes.batching import Batching
from fxsplit.passes.linearity import can_interleave
from fxsplit.passes.simplify import simplified
from fxsplit.plans import Plan
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.returned import protect
from fxsplit.runtime.streaming.loader import Loader, Streamed
from fxsplit.solve import evaluate


class Executable:
    """Each form of the program is lowered when it is first needed."""

    def __init__(
        self,
        entry: Entry,
        plan: Plan,
        options: Options,
        inputs: Inputs,
        output_device: torch.device | None,
        streamed: Streamed,
    ) -> None:
        assert entry.program is not None
        program, self._redo = simplified(entry.program), entry.redo
        outlines = {name: streamed.outline(tensor) for name, tensor in program.tensors.items()}
        outlined = dataclasses.replace(program, tensors=outlines)
        places = partition(outlined, plan, options.devices, options.keep_together)
        places = with_compilers(outlined, places, compiler_around())
        constants = {
            str(node.target): program.tensors[str(node.target)].to(places[next(iter(node.users))].device.location)
            for node in program.graph.find_nodes(op="get_attr")
            if node.target in program.constants
        }
        self.program = dataclasses.replace(program, tensors={**program.tensors, **constants})
        #: The program as the lowering sees it, with each streamed weight on its device.
        self.placed = dataclasses.replace(program, tensors=outlines | constants)
        self.streamed = streamed
        stage_costs = evaluate(plan.solution.problem, plan.solution.stages).stage_costs
        self.target = Target(places, [tensor.device for tensor in inputs.tensors], output_device, stage_costs)
        self._tensors = [self.program.tensors[str(node.target)] for node in program.graph.find_nodes(op="get_attr")]
        self._divider = Divider(self.program, self.target, plan, options)
        self._forms: dict[tuple[bool, bool], _Form] = {}
        self._plan, self._options = plan, options
        self._with_cache: Executable | None = None

    def prepare(self, inputs: Inputs, *, train: bool = False) -> Batch:
        """Find a call's sizes and micro-batches, and lower the form that it needs. Nothing of the call happens yet."""
        batch = Batch(read_sizes(self.program.symbols, *inputs.tensors))
        # Hooks on saved tensors, such as an outer checkpoint's, expect one autograd graph on one thread.
        if not inputs.is_decoding and private.saved_tensor_hooks() is None:
            batch = self._divider.divide(batch, is_train_step=train)
        form = self._form(batch)
        _ = (train and form.interleaved) or form.lowered
        return batch

    def __call__(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> Any:
        with self._effects(inputs):
            if self.program.with_cache is None:
                return self.program.results.build(self._run(batch, inputs, loader), inputs.carriers)
            repetition = Repetition(lambda: self._run_with_cache(inputs, loader), [*inputs.tensors, *self._tensors])
            leaves = self._run(batch, inputs, loader)
        repetition.expect(leaves)
        return with_lazy_cache(self.program.results, leaves, repetition)

    def _run_with_cache(self, inputs: Inputs, loader: Loader | None) -> Sequence[Any]:
        if self._with_cache is None:
            entry, device = Entry(self.program.with_cache), self.target.output_device
            self._with_cache = Executable(entry, self._plan, self._options, inputs, device, self.streamed)
        return self._with_cache._run(self._with_cache.prepare(inputs), inputs, loader)

    def _run(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> Sequence[Any]:
        module, bypassed = self._form(batch).lowered
        # Autocast's casts are nodes of the graph.
        with private.without_autocast():
            leaves = module.forward(batch, *inputs.tensors, *self._weights(batch, loader))
        for index, copies in bypassed.items():
            protect(leaves[index], [leaves[copy] for copy in copies])
        return write_back(leaves, [inputs.tensors[index] for index in self.program.written])

    def train(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> torch.Tensor:
        """Run a program that returns a loss, forward and backward."""
        with private.without_autocast():
            if (interleaved := self._form(batch).interleaved) is not None:
                with self._effects(inputs):
                    return interleaved.forward(batch, *inputs.tensors, *self._weights(batch, loader))
            loss = self(batch, inputs, loader)
            loss.backward()
            return loss.detach()

    def _effects(self, inputs: Inputs) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._redo is None else self._redo.applied(inputs.tensors)

    def _weights(self, batch: Batch, loader: Loader | None) -> Iterable[torch.Tensor]:
        if loader is None:
            return self._tensors
        return (loader.on_device(each, is_pipelined=batch.microbatches > 1) for each in self._tensors)

    def _form(self, batch: Batch) -> _Form:
        key = is_divided, along_tokens = len(batch.rows) > 1, batch.along_tokens
        if key not in self._forms:
            batching = self._divider.batching(along_tokens=along_tokens) if is_divided else Batching()
            self._forms[key] = _Form(self.placed, self.target, batching)
        return self._forms[key]


@dataclasses.dataclass
class _Form:
    """The program for calls that are whole, or that are divided in one way."""

    program: Program
    target: Target
    batching: Batching

    @cached_property
    def lowered(self) -> tuple[GraphModule, dict[int, list[int]]]:
        arguments = self.program, self.target, self.batching
        return lower(*arguments), bypassed_results(*arguments)

    @cached_property
    def interleaved(self) -> GraphModule | None:
        if not (self.batching.divisions and can_interleave(self.program, self.batching)):
            return None
        return lower_interleaved(self.program, self.target, self.batching)
