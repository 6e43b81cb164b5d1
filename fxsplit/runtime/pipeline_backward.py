"""Puts a pipeline's results into the caller's autograd graph, and runs its backward actions when autograd arrives.

The graph has a node for each result, with edges to the results that it was computed from, and below them *gates*,
which have the edges to the inputs:

    logits ──▶ features ──▶ gate ──▶ parameters
       └────────────────────▲

A result's node only notes its gradient. The first gate to run then takes all of them through the pipeline at once.
But if someone looks at the gradient of ``features``, the node of ``logits`` runs the pipeline as far as ``features``,
and hands what arrives there to autograd.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cost_models.actions import Schedule
from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import entry_point
from fxsplit.runtime.accumulation import accumulating_in_place, shielded, skip_hooks_without_gradient
from fxsplit.runtime.current import restored_on_error
from fxsplit.runtime.gradient_observers import GradientObserver, observed
from fxsplit.runtime.interpreter import Interpreter
from fxsplit.runtime.tapes import Gradients, add_gradient, anchor, intercepting


@dataclass
class _Pass:
    """The state of one backward pass. Results and inputs go by their index.

    Attributes:
        awaited: The results whose nodes are still to run. ``observed`` are those that need their whole gradient.
        given: The gradients that results have received, and that have not been through the pipeline yet.
        of_results: What has been computed for observed results, until autograd takes it. Likewise ``of_inputs``.
        components: Those of the results that have received a gradient.
    """

    awaited: set[int]
    observed: set[int]
    given: dict[int, Tensor] = field(default_factory=dict)
    of_results: dict[int, Tensor] = field(default_factory=dict)
    of_inputs: dict[int, Tensor] = field(default_factory=dict)
    components: set[int] = field(default_factory=set)


class PipelineBackward:
    """The backward side of one call, whose forward actions ``interpreter`` has run."""

    def __init__(self, interpreter: Interpreter, schedule: Schedule, inputs: Sequence[Tensor]) -> None:
        self._wiring, self._batch, self._schedule = interpreter.wiring, interpreter.batch, schedule
        #: Dropped as soon as no result can have another backward pass.
        self._forward: tuple[Interpreter, Sequence[Tensor]] | None = interpreter, inputs
        self._versions = self._versions_of(inputs)
        self._unspent = {result.component for result in self._wiring.results if result.requires_grad}
        self._nodes: dict[int, weakref.ref[Any]] = {}
        self._observers: dict[GradientObserver, int] = {}
        self._passes: dict[int, _Pass] = {}
        #: The parameters that had no hooks when they were read.
        self._plain: dict[int, Tensor] = {}
        # Autograd runs nodes of different devices on different threads.
        self._lock = threading.RLock()

    def connect(self, inputs: Sequence[Tensor], results: Sequence[tuple[Tensor, bool]]) -> list[Tensor]:
        """The results with their history. Each comes with whether it has a gradient."""
        wiring, tensors = self._wiring, [tensor for tensor, _ in results]
        differentiable = [index for index, (_, has_gradient) in enumerate(results) if has_gradient]
        # Autograd visits all that a gate has edges to. A hook or an earlier op would notice a visit without a gradient,
        # so those inputs get a gate that only their own results lead to. The other parameters share one.
        groups: defaultdict[frozenset[int], list[int]] = defaultdict(list)
        for value, dependents in wiring.dependents.items():
            if inputs[value].is_leaf and not private.has_gradient_hooks(inputs[value]):
                self._plain[value] = inputs[value]
            else:
                groups[dependents].append(value)
        device = wiring.results[0].device

        def gate(values: Sequence[int], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            return _Gate.apply(self, values, outputs, anchor(), *shielded([inputs[each] for each in values], device))

        token = [torch.empty(0, device="cpu" if device.type == "cpu" else device)] if groups else []
        tokens = {dependents: gate(values, token)[0] for dependents, values in groups.items()}
        gated = gate(list(self._plain), [tensors[index] for index in differentiable])
        for index, tensor in zip(differentiable, gated, strict=True):
            earlier = [tensors[each] for each in wiring.results[index].earlier]
            own_gates = [token for dependents, token in tokens.items() if index in dependents]
            tensors[index] = _Result.apply(self, index, tensor, *earlier, *own_gates)
            self._nodes[index] = weakref.ref(tensors[index].grad_fn)
        consumed = {each for index in differentiable for each in wiring.results[index].earlier}
        self._observers = {GradientObserver(tensors[index]): index for index in consumed.intersection(differentiable)}
        return tensors

    def take_gradient(self, index: int, gradient: Tensor | None) -> Gradients:
        """Note a result's gradient. Return those of the observed results that it was computed from."""
        with self._lock:
            state, earlier = self._running_pass(), self._wiring.results[index].earlier
            state.awaited.discard(index)
            add_gradient(state.given, index, gradient)
            if not state.observed.isdisjoint(earlier):
                self._propagate(state)
            return [state.of_results.pop(each, None) for each in earlier]

    def give_gradients(self, values: Sequence[int]) -> Gradients:
        with self._lock:
            self._propagate(state := self._running_pass())
            for value in (self._plain.keys() & values) - state.of_inputs.keys():
                if private.has_gradient_hooks(self._plain[value]):
                    skip_hooks_without_gradient(self._plain[value])
            return [state.of_inputs.pop(value, None) for value in values]

    def _versions_of(self, inputs: Sequence[Tensor]) -> list[int]:
        return [private.version(each) for value, each in enumerate(inputs) if value not in self._wiring.written]

    def _running_pass(self) -> _Pass:
        if (key := private.backward_pass_id()) not in self._passes:
            awaited = {index for index, weak in self._nodes.items() if (node := weak()) and private.may_reach(node)}
            self._passes[key] = _Pass(awaited, {self._observers[each] for each in observed(self._observers)})
            private.after_backward(functools.partial(self._passes.pop, key))
        return self._passes[key]

    def _propagate(self, state: _Pass) -> None:
        """Take the given gradients through the pipeline. They stop at the observed results that are still awaited."""
        if not state.given:
            return
        if self._forward is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )
        (interpreter, inputs), results = self._forward, self._wiring.results
        given, state.given = state.given, {}
        state.components.update(results[index].component for index in given)
        retain_graph = bool(state.awaited) or private.backward_retains_graph()
        if not retain_graph:
            self._unspent -= state.components
            self._forward = self._forward if self._unspent else None
        stops: dict[int, list[Any]] = {index: [] for index in state.observed & state.awaited}
        with restored_on_error(self._wiring.locations_with(inputs)):
            if torch.is_grad_enabled() or any(map(private.is_vmapped, given.values())):
                gradients = self._unpipelined(interpreter, inputs, given, stops)
            else:
                reached = (value for value, each in self._wiring.dependents.items() if not each.isdisjoint(given))
                parameters = {value: inputs[value] for value in reached if inputs[value].is_leaf and not state.awaited}
                with accumulating_in_place(interpreter.shared, parameters), contextlib.ExitStack() as stack:
                    for index in stops:
                        stops[index] = stack.enter_context(intercepting(interpreter.edges(results[index].value)))
                    interpreter.feed_gradients([given.get(index) for index in range(len(results))])
                    actions = self._schedule.backward_pass
                    interpreter.run(actions, retain_graph=retain_graph, keep_tapes=bool(self._unspent))
                gradients = interpreter.input_gradients()
            for value, gradient in enumerate(gradients):
                add_gradient(state.of_inputs, value, gradient)
            for index, parts in stops.items():
                if parts[0] is not None:
                    add_gradient(state.of_results, index, results[index].gather(parts, self._batch))

    def _unpipelined(
        self, interpreter: Interpreter, inputs: Sequence[Tensor], given: dict[int, Tensor], stops: dict[int, list[Any]]
    ) -> Gradients:
        """For ``create_graph=True`` and ``vmap``: run forward again in one autograd graph, and differentiate that."""
        if self._versions_of(inputs) != self._versions:
            raise RuntimeError("A weight or an input has been modified by an inplace operation since forward used it.")
        create_graph, results = torch.is_grad_enabled(), self._wiring.results
        with torch.enable_grad():
            # One tensor may be several inputs, and each must get only its own part of the gradient.
            inputs = [tensor.view_as(tensor) for tensor in inputs]
            parts = interpreter.run_in_one_graph(self._schedule.forward_pass, inputs)
            roots = [results[index].gather(parts[index], self._batch) for index in given]
        if not (wanted := [tensor for tensor in inputs if tensor.requires_grad]):
            return []
        with torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as stack:
            for index in stops:
                edges = list(map(torch.autograd.graph.get_gradient_edge, parts[index]))
                stops[index] = stack.enter_context(intercepting(edges))
            seeds = list(given.values())
            found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True))
        return [next(found) if tensor.requires_grad else None for tensor in inputs]


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PipelineBackward, index: int, result: Tensor, *earlier_and_gates: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.index, ctx.edges = call, index, len(earlier_and_gates)
        # Unlike a view, a detached tensor may be changed in place by the caller.
        return result.detach()

    @staticmethod
    @entry_point
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        earlier = ctx.call.take_gradient(ctx.index, gradient)
        # The gate has no use for the gradient, but autograd then makes its stream wait for it.
        return None, None, gradient, *earlier, *[None] * (ctx.edges - len(earlier))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PipelineBackward, values: Sequence[int], outputs: Sequence[Tensor], *_: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.values = call, values
        return tuple(each.detach() for each in outputs)

    @staticmethod
    @entry_point
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        return None, None, None, None, *ctx.call.give_gradients(ctx.values)
