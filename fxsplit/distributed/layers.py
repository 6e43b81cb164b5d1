"""A program as a chain of layers, and what tensor parallelism would change in each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch.fx import Node

from fxsplit import solve
from fxsplit.capture.program import base_of, info, infos
from fxsplit.distributed.chain import Traits
from fxsplit.distributed.stages import Dependencies
from fxsplit.distributed.tensor_groups import Group, sharded_dims
from fxsplit.measure.problems import Step
from fxsplit.measure.profile import DeviceProfile
from fxsplit.passes.sites import Site

T = TypeVar("T")


def as_layers(step: Step) -> tuple[Step, list[int]]:
    """Join sites so that each layer has a parameter, as each rank's optimizer must. Also gives each site's layer."""
    layer_of, count = [], 0
    for site in step.sites:
        count += bool(_parameters(step, site))
        layer_of.append(max(count - 1, 0))
    members: list[list[int]] = [[] for _ in range(layer_of[-1] + 1)]
    for index, layer in enumerate(layer_of):
        members[layer].append(index)
    joined = replace(
        step,
        sites=[
            replace(step.sites[each[0]], nodes=tuple(node for index in each for node in step.sites[index].nodes))
            for each in members
        ],
        weights=[{name: held for index in each for name, held in step.weights[index].items()} for each in members],
        allowed=[frozenset({0})] * len(members),
    )
    return joined, layer_of


def crossing_values(step: Step, dependencies: Dependencies) -> tuple[solve.Value, ...]:
    """Only what is heavy travels. Each rank has the inputs, and makes its own masks."""
    layer_of = {node: index for index, site in enumerate(step.sites) for node in site.nodes}
    layer_of, values = dependencies.with_late_views(layer_of), []
    for node in filter(dependencies.heavy.__contains__, step.program.ops):
        consumers = {layer_of.get(user, len(step.sites) - 1) for user in node.users} - {layer_of[node]}
        if consumers and "tensor" in node.meta:
            tensor, producer = info(node), layer_of[node]
            value = solve.Value(producer, tuple(sorted(consumers)), tensor.size_bytes, label=str(tensor))
            values.append(replace(value, differentiable=tensor.requires_grad))
    return tuple(values)


def traits_of(step: Step, groups: Sequence[Group], profile: DeviceProfile) -> Traits:
    rows = {group.row.node for group in groups}
    inside = {node for group in groups for node in (*group.between, *(column.node for column in group.columns))}
    divided = inside | rows
    # The columns of a group sum the gradient of an input that they share once.
    inputs = ({column.input: column.node for column in group.columns} for group in groups)
    entries = {column: input for each in inputs for input, column in each.items() if info(input).requires_grad}
    timings, sharded, training = profile.timings[1], sharded_dims(groups), step.program.training
    weight_bytes = {name: tensor.nbytes for held in step.weights for name, tensor in held.items()}
    reduced = [
        [[info(node).size_bytes for node in site.nodes if node in rows] for site in step.sites],
        [
            [info(entries[node]).size_bytes for node in site.nodes if training and node in entries]
            for site in step.sites
        ],
    ]

    def time_s(node: Node) -> float:
        return timings[node].forward_s + timings[node].backward_s if node in timings else 0.0

    def allocated_bytes(node: Node) -> float:
        return sum(each.size_bytes for each in infos(node)) * (base_of(node) is node)

    return Traits(
        time_share=np.array([_share(site.nodes, divided, time_s) for site in step.sites]),
        weight_share=np.array([_share(held, sharded, weight_bytes.__getitem__) for held in step.weights]),
        activation_share=np.full(len(step.sites), _share(step.program.ops, inside, allocated_bytes)),
        reduced_bytes=np.array([[sum(sizes) for sizes in direction] for direction in reduced]),
        reductions=np.array([[len(sizes) for sizes in direction] for direction in reduced]),
        trained_tensors=np.array([sum(each.requires_grad for each in held.values()) for held in step.weights]),
        tied_bytes=_tied_bytes(step),
    )


def _share(items: Iterable[T], chosen: Collection[T], size: Callable[[T], float]) -> float:
    sizes = {item: size(item) for item in items}
    return sum(each for item, each in sizes.items() if item in chosen) / (sum(sizes.values()) or 1)


def _parameters(step: Step, site: Site) -> list[Node]:
    return [each for node in site.nodes for each in node.all_input_nodes if step.program.is_parameter(each)]


def _tied_bytes(step: Step) -> np.ndarray:
    """A shared weight's copy is charged to its last user."""
    last_user = {node: index for index, site in enumerate(step.sites) for node in _parameters(step, site)}
    tied_bytes = np.zeros(len(step.sites))
    for node, index in last_user.items():
        tied_bytes[index] += info(node).size_bytes * (node.target not in step.weights[index])
    return tied_bytes
