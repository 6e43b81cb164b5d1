"""A captured program, placed by a plan and ready to call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.program_cache import Entry
from fxsplit.capture.sizes import Shapes, read_sizes
from fxsplit.frontend.cache_results import Repetition, with_lazy_cache, write_back
from fxsplit.frontend.microbatches import Divider
from fxsplit.lower.builder import is_known_to_draw, may_draw
from fxsplit.lower.compilation import with_compilers
from fxsplit.lower.load_order import load_order
from fxsplit.lower.outer_graph import Target, lower, lower_interleaved
from fxsplit.lower.partition import partition
from fxsplit.lower.shards import with_sharding
from fxsplit.options import Options
from fxsplit.passes.batching import Batching
from fxsplit.passes.linearity import can_interleave
from fxsplit.passes.simplify import simplified
from fxsplit.plans import LastCall, Plan
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.draws import DRAWING, fingerprint, following
from fxsplit.runtime.streaming.loader import Loader, Order, Streamed
from fxsplit.solve import Axis

#: For each model's options, its latest calls that drew random numbers, by their generator's state and their shapes.
_DRAWN = WeakIdKeyDictionary()
_MOST_DRAWN = 4096


class _Drawn(NamedTuple):
    """What decides a call's random numbers, besides the generator's state."""

    batch: Batch
    seeds_each_op: bool


def _remember(calls: dict[Any, _Drawn], start: Any, drawn: _Drawn) -> None:
    with DRAWING:
        calls.setdefault(start, drawn)
        if len(calls) > _MOST_DRAWN:
            del calls[next(iter(calls))]


class Executable:
    """The program is lowered for each way to divide a call, when a call first needs it.

    A call that starts from an earlier call's random state is divided as that one was, to draw the same numbers.
    Checkpoints and GradCache rely on that, although one of their two calls has no gradients.
    """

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
        program, self._call_effects = simplified(entry.program), entry.effects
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
        stage_costs = plan.evaluation.stage_costs
        self.target = Target(places, [tensor.device for tensor in inputs.tensors], output_device, stage_costs)
        self._tensors = [self.program.tensors[str(node.target)] for node in program.graph.find_nodes(op="get_attr")]
        self._divider = Divider(self.program, self.target, plan, options)
        self._forms: dict[tuple[bool, ...], _Form] = {}
        self._orders: dict[tuple[int, bool, bool], list[Order]] = {}
        drawing = [node for node in program.ops if may_draw(node)]
        self._generators = {each.location for node in drawing for each in (places[node].group or places[node]).devices}
        is_random = any(map(is_known_to_draw, drawing))
        #: None if the program has no random op.
        self._drawn: dict[Any, _Drawn] | None = _DRAWN.setdefault(options, {}) if is_random else None
        # If a call in train mode has an inference plan, its repetition with gradients will get another plan.
        self._seeds_each_op = not plan.solution.problem.training and any(at.module.training for at in program.calls)
        self._plan, self._options = plan, options
        self._with_cache: Executable | None = None

    def prepare(self, inputs: Inputs, *, train: bool = False) -> Batch:
        """Find a call's sizes and micro-batches, and lower the form that it needs. Nothing of the call happens yet."""
        sizes = read_sizes(self.program.symbols, *inputs.tensors)
        # Hooks on saved tensors, such as an outer checkpoint's, need one autograd graph, which cannot be divided.
        may_divide = not inputs.is_decoding and private.saved_tensor_hooks() is None
        # What shares draw depends on their sizes, so a call that may be repeated under another plan has none.
        may_shard = may_divide and self._plan.axis and not (self._seeds_each_op and self._drawn is not None)
        batch = Batch(sizes, is_sharded=bool(may_shard))
        earlier = self._drawn.get(self._random_start(inputs)) if self._drawn and not train else None
        if earlier is not None and self._can_divide(batch, like=earlier.batch):
            batch = dataclasses.replace(earlier.batch, sizes=batch.sizes, fewest=[])
        elif may_divide:
            batch = self._divider.divide(batch, is_train_step=train)
        form = self._form(batch, self._drawing(batch, inputs, earlier).seeds_each_op)
        lowered = (train and form.interleaved) or form.lowered
        if self.streamed.devices and (key := (len(batch.rows), batch.along_tokens, train)) not in self._orders:
            forward, backward = load_order(self.placed, self.target.places, form.batching, lowered, batch)
            passes = (forward + backward, []) if train else (forward, backward)
            self._orders[key] = [self.streamed.order(self.program.tensors[name] for name in each) for each in passes]
        return batch

    def described(self, batch: Batch) -> LastCall:
        """How a prepared call runs."""
        form = self._form(batch)
        compiled, along_tokens = form.target.is_compiled, batch.along_tokens
        return LastCall("graph", batch.microbatches, along_tokens=along_tokens, is_compiled=compiled, sharded=form.axis)

    def orders(self, batch: Batch, *, train: bool) -> list[Order]:
        """For the ``Loader`` of a prepared call. It corrects them where the graph does not show what is read."""
        return self._orders[len(batch.rows), batch.along_tokens, train]

    def __call__(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> Any:
        with self._effects(inputs):
            if self.program.with_cache is None:
                return self.program.results.build(self.run(batch, inputs, loader), inputs.caches)
            repetition = Repetition(lambda: self._run_with_cache(inputs, loader), [*inputs.tensors, *self._tensors])
            leaves = self.run(batch, inputs, loader)
        repetition.expect(leaves)
        return with_lazy_cache(self.program.results, leaves, repetition)

    def _run_with_cache(self, inputs: Inputs, loader: Loader | None) -> Sequence[Any]:
        if self._with_cache is None:
            entry, device = Entry(self.program.with_cache), self.target.output_device
            self._with_cache = Executable(entry, self._plan, self._options, inputs, device, self.streamed)
        return self._with_cache.run(self._with_cache.prepare(inputs), inputs, loader)

    def run(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> Sequence[Any]:
        """The leaves of the result. The call's Python objects, such as its caches, stay as they are."""
        start = self._drawn is not None and self._random_start(inputs)
        drawn = self._drawing(batch, inputs, self._drawn.get(start) if self._drawn else None)
        module = self._form(batch, drawn.seeds_each_op).lowered
        generators = () if drawn.seeds_each_op else self._generators
        # Autocast's casts are nodes of the graph.
        with private.without_autocast(), following(self.target.home, generators):
            leaves = module.forward(batch, *inputs.tensors, *self._weights(batch, loader))
        if self._drawn is not None:
            _remember(self._drawn, start, drawn)
        return write_back(leaves, [inputs.tensors[index] for index in self.program.written])

    def train(self, batch: Batch, inputs: Inputs, loader: Loader | None) -> torch.Tensor:
        """Run a program that returns a loss, forward and backward."""
        with private.without_autocast():
            if (interleaved := self._form(batch).interleaved) is not None:
                with self._effects(inputs), following(self.target.home, self._generators):
                    return interleaved.forward(batch, *inputs.tensors, *self._weights(batch, loader))
            loss = self(batch, inputs, loader)
            loss.backward()
            return loss.detach()

    def _effects(self, inputs: Inputs) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._call_effects is None else self._call_effects.applied(inputs.tensors)

    def _weights(self, batch: Batch, loader: Loader | None) -> Iterable[torch.Tensor]:
        if loader is None:
            return self._tensors
        return (loader.on_device(each, is_pipelined=batch.microbatches > 1) for each in self._tensors)

    def _random_start(self, inputs: Inputs) -> tuple[int, Shapes]:
        return fingerprint(self.target.home), inputs.shapes

    def _drawing(self, batch: Batch, inputs: Inputs, earlier: _Drawn | None) -> _Drawn:
        return earlier or _Drawn(batch, self._seeds_each_op and self._drawn is not None and not inputs.is_decoding)

    def _can_divide(self, batch: Batch, like: Batch) -> bool:
        """Whether this program can take the micro-batches of an earlier call, which may have run another program."""
        found = self._form(like).batching
        is_alike = found.divisions and found.is_along_tokens == like.along_tokens
        return len(like.rows) == 1 or bool(is_alike and batch.size(found.size) == sum(like.rows))

    def _form(self, batch: Batch, seeds_each_op: bool = False) -> _Form:
        is_divided, along_tokens = len(batch.rows) > 1, batch.along_tokens
        key = is_divided, along_tokens, batch.is_sharded, seeds_each_op
        if key not in self._forms:
            batching = self._divider.batching(along_tokens=along_tokens) if is_divided else Batching()
            places, axis = self.target.places, self._plan.axis if batch.is_sharded else None
            if self._plan.solution.problem.groups and (axis or is_divided):
                places, batching = with_sharding(self.placed, places, batching, axis, self._options.keep_together)
            target = dataclasses.replace(self.target, places=places, seeds_each_op=seeds_each_op)
            is_shared = any(place.sharding and place.sharding.divisions for place in places.values())
            self._forms[key] = _Form(self.placed, target, batching, axis if is_shared else None)
        return self._forms[key]


@dataclasses.dataclass
class _Form:
    """The program for calls that are whole, or that are divided in one way."""

    program: Program
    target: Target
    batching: Batching
    axis: Axis | None

    @cached_property
    def lowered(self) -> GraphModule:
        return lower(self.program, self.target, self.batching)

    @cached_property
    def interleaved(self) -> GraphModule | None:
        if not (self.batching.divisions and can_interleave(self.program, self.batching)):
            return None
        return lower_interleaved(self.program, self.target, self.batching)
