"""Adds to a problem what the planner needs to know for offloading."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.fx import Node

from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.capture.program import Program, alias_of, base_of, info, origin, writes
from fxsplit.integrations.quantized import can_be_streamed, hidden_bytes, streamed_bytes
from fxsplit.measure.optimizers import OptimizerCost
from fxsplit.weights.origins import FileBacked
from fxsplit.weights.sharing import overlapping

#: What the runtime's Python takes for one load.
LOAD_S = 2e-4

_CASTS = (torch.ops.aten.to, torch.ops.aten._to_copy)


def streamable_weights(model: nn.Module) -> set[torch.Tensor]:
    """Matrices and filters. Biases and norms are too small to matter, and cuDNN and TorchScript need real memory.

    Weights that overlap stay together on one device.
    """
    layers = (module for module in model.modules() if isinstance(module, nn.RNNBase | torch.jit.ScriptModule))
    bound: set[torch.Tensor] = {each for layer in layers for each in layer.parameters()}
    bound |= overlapping([*model.parameters(), *model.buffers()]).keys()
    return {
        each
        for each in model.parameters()
        if (can_be_streamed(each) or type(each) is FileBacked)
        and each.dim() > 1
        and each.numel()
        and each.layout == torch.strided
        and not (each.is_complex() or each.is_quantized)
        and each not in bound
    }


@dataclass(frozen=True)
class Offer:
    """The weights that may be streamed.

    Attributes:
        by_site: Those that each site holds.
        stored: Those that may stay in their files if they are not trained.
        program: The step that uses them, if it has been traced.
        copies: How many copies of the model stream the same weights.
    """

    by_site: Sequence[Sequence[torch.Tensor]]
    stored: Collection[torch.Tensor]
    optimizer: OptimizerCost
    program: Program | None = None
    copies: int = 0

    def added_to(self, problem: solve.Problem, host: solve.Host) -> solve.Problem:
        nodes = self.program.graph.find_nodes(op="get_attr") if self.program else ()
        node_of = {self.program.tensors[str(node.target)]: node for node in nodes if self.program}
        tied = {site for tie in problem.ties for site in tie}
        sites = []
        for index, (site, weights) in enumerate(zip(problem.sites, self.by_site, strict=True)):
            is_trained = any(cost.memory.gradients for cost in site.costs if cost)
            # A gradient that is a sum of several parts is formed on the device.
            is_summed = problem.microbatches > 1 or index in tied
            used = [node_of[each] for each in weights if each in node_of]
            streamable = self._streamable(weights, used, problem, is_trained, is_summed) if weights else None
            hidden = Memory(weights=sum(map(hidden_bytes, weights)))
            costs = (
                each and replace(each, memory=each.memory + hidden, recomputing=each.recomputing + hidden)
                for each in site.costs
            )
            sites.append(replace(site, costs=tuple(costs), streamable=streamable))
        return replace(problem, sites=tuple(sites), host=host)

    def _streamable(
        self,
        weights: Sequence[torch.Tensor],
        nodes: Sequence[Node],
        problem: solve.Problem,
        is_trained: bool,
        is_summed: bool,
    ) -> solve.Streamable:
        trained = {each for each in weights if is_trained and each.requires_grad}
        size_bytes, gradient_bytes = (sum(map(streamed_bytes, group)) for group in (weights, trained))
        state_bytes = int(gradient_bytes * self.optimizer.state)
        is_checkpointed = any(origin(user).checkpoint is not None for node in nodes for user in node.users)
        casts = [cast for node in nodes for cast in _casts(node)]
        if problem.training:
            kept = [cast for cast in casts if _meets_a_gradient(cast) and not is_checkpointed]
        else:
            kept = casts if problem.microbatches > 1 else []
        return solve.Streamable(
            freed=Memory(
                weights=(1 + self.copies) * size_bytes + sum(map(hidden_bytes, weights)),
                gradients=0 if is_summed else gradient_bytes,
                optimizer=state_bytes,
                update=int(gradient_bytes * self.optimizer.update),
                activations=sum(info(cast).size_bytes for cast in kept),
            ),
            host_bytes=(1 + self.copies) * size_bytes + gradient_bytes + state_bytes,
            stored_bytes=sum(each.nbytes for each in weights if each in self.stored and each not in trained),
            gradient_bytes=gradient_bytes,
            backward_loads=problem.training * (1 + is_checkpointed),
        )


def offered(
    model: nn.Module, program: Program | None, weights: Sequence[Mapping[str, torch.Tensor]]
) -> list[list[torch.Tensor]]:
    """For each site, those of its ``weights`` that can be streamed, and that the program does not change."""
    changed = (base_of(target) for node in (program.ops if program else ()) for target in writes(node))
    able = streamable_weights(model) - {
        program.tensors[str(node.target)] for node in changed if program and node.op == "get_attr"
    }
    return [[each for each in held.values() if each in able] for held in weights]


def _casts(node: Node) -> Iterator[Node]:
    """Copies of a weight in another dtype."""
    for user in node.users:
        if alias_of(user) is node:
            yield from _casts(user)
        elif getattr(user.target, "overloadpacket", None) in _CASTS:
            yield user


def _meets_a_gradient(node: Node) -> bool:
    """Whether backward needs ``node`` for the gradient of what it is multiplied with."""
    return any(
        _meets_a_gradient(user)
        if alias_of(user) is node
        else any(info(each).requires_grad for each in user.all_input_nodes[:1] if "tensor" in each.meta)
        for user in node.users
    )
