"""A program's sites as a chain that ranks can cut anywhere, and what a mesh changes in each one's costs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fxsplit import solve
from fxsplit.capture.program import Program, base_of, bytes_of, info
from fxsplit.measure.formulation import Step
from fxsplit.measure.profile import DeviceProfile
from fxsplit.passes.sites import Site
from fxsplit.ranks.tensor_groups import TensorGroup, sharded_dims


@dataclass(frozen=True)
class SiteTraits:
    """How tensor and data parallelism affect one site.

    Attributes:
        time_share: The share of its time that ``tp`` divides. Likewise for its weights and its activations.
        summed_bytes: The size for the whole batch of each tensor that ``tp`` sums, in forward and in backward.
        trained_tensors: How many gradients it has.
        tied_bytes: The bytes of earlier sites' weights that it is the last to use, and that a cut would have to copy.
    """

    time_share: float = 0.0
    weight_share: float = 0.0
    activation_share: float = 0.0
    summed_bytes: tuple[Sequence[int], Sequence[int]] = ((), ())
    trained_tensors: int = 0
    tied_bytes: int = 0


def join_sites(step: Step) -> Step:
    """Join sites so that each has a parameter. A rank without one could not build an optimizer."""
    sites, weights = [step.sites[0]], [{**step.weights[0]}]
    for site, held in zip(step.sites[1:], step.weights[1:], strict=True):
        if _parameters(step.program, site) and _parameters(step.program, sites[-1]):
            sites.append(site)
            weights.append({})
        else:
            sites[-1] = replace(sites[-1], nodes=sites[-1].nodes + site.nodes)
        weights[-1].update(held)
    return replace(step, sites=sites, weights=weights, allowed=step.allowed[: len(sites)])


def chain_values(step: Step, sent: Collection[Node]) -> Iterator[solve.Value]:
    """What would cross a cut. A rank talks only to its neighbours, so a value visits every site up to its last user."""
    last, site_of = len(step.sites) - 1, {node: at for at, site in enumerate(step.sites) for node in site.nodes}
    for node, at in site_of.items():
        visited = tuple(range(at + 1, max((site_of.get(user, last) for user in node.users), default=0) + 1))
        if visited and node in sent and "tensor" in node.meta:
            tensor = info(node)
            yield solve.Value(at, visited, tensor.size_bytes, differentiable=tensor.requires_grad, label=str(tensor))
    # Empty values keep the sites in order, even where one does not read the one before it.
    yield from (solve.Value(site, (site + 1,), 0, differentiable=False) for site in range(last))


def traits_of(step: Step, groups: Sequence[TensorGroup], profile: DeviceProfile) -> Iterator[SiteTraits]:
    program, sharded, rows = step.program, sharded_dims(groups), {group.row.node for group in groups}
    inside = {node for group in groups for node in (*group.between, *(column.node for column in group.columns))}
    # The columns of a group sum the gradient of an input that they share once.
    inputs = ({column.input: column.node for column in group.columns} for group in groups if program.training)
    entries = {node: input for each in inputs for input, node in each.items() if info(input).requires_grad}
    times_s = {node: timing.forward_s + timing.backward_s for node, timing in profile.timings[1].items()}
    allocated = {node: bytes_of(node) for node in program.ops if base_of(node) is node}
    divided, activation_share = inside | rows, _share(allocated, inside)
    last_user = {node: site for site in step.sites for node in _parameters(program, site)}
    for site, held in zip(step.sites, step.weights, strict=True):
        tied = {node for node in _parameters(program, site) if last_user[node] is site and node.target not in held}
        yield SiteTraits(
            time_share=_share({node: times_s.get(node, 0.0) for node in site.nodes}, divided),
            weight_share=_share({name: tensor.nbytes for name, tensor in held.items()}, sharded),
            activation_share=activation_share,
            summed_bytes=(
                [info(node).size_bytes for node in site.nodes if node in rows],
                [info(entries[node]).size_bytes for node in site.nodes if node in entries],
            ),
            trained_tensors=program.training * sum(each.requires_grad for each in held.values()),
            tied_bytes=sum(info(node).size_bytes for node in tied),
        )


def _share(sizes: Mapping[Any, float], chosen: Collection[Any]) -> float:
    return sum(size for item, size in sizes.items() if item in chosen) / (sum(sizes.values()) or 1)


def _parameters(program: Program, site: Site) -> list[Node]:
    return [each for node in site.nodes for each in node.all_input_nodes if program.is_parameter(each)]
