"""What a mesh can change in the costs of each site."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch.fx import Node

from fxsplit.capture.program import base_of, info, infos
from fxsplit.measure.formulation import Step
from fxsplit.measure.profile import DeviceProfile
from fxsplit.ranks.site_chain import parameters_of
from fxsplit.ranks.tensor_groups import Group, sharded_dims

T = TypeVar("T")


@dataclass(frozen=True)
class SiteTraits:
    """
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


def traits_of(step: Step, groups: Sequence[Group], profile: DeviceProfile) -> list[SiteTraits]:
    rows = {group.row.node for group in groups}
    inside = {node for group in groups for node in (*group.between, *(column.node for column in group.columns))}
    timings, sharded, training = profile.timings[1], sharded_dims(groups), step.program.training
    # The columns of a group sum the gradient of an input that they share once.
    inputs = ({column.input: column.node for column in group.columns} for group in groups)
    entries = {node: input for each in inputs for input, node in each.items() if training and info(input).requires_grad}
    weight_bytes = {name: tensor.nbytes for held in step.weights for name, tensor in held.items()}

    def time_s(node: Node) -> float:
        return timings[node].forward_s + timings[node].backward_s if node in timings else 0.0

    def allocated_bytes(node: Node) -> float:
        return sum(each.size_bytes for each in infos(node)) * (base_of(node) is node)

    divided, activation_share = inside | rows, _share(step.program.ops, inside, allocated_bytes)
    return [
        SiteTraits(
            time_share=_share(site.nodes, divided, time_s),
            weight_share=_share(held, sharded, weight_bytes.__getitem__),
            activation_share=activation_share,
            summed_bytes=(
                [info(node).size_bytes for node in site.nodes if node in rows],
                [info(entries[node]).size_bytes for node in site.nodes if node in entries],
            ),
            trained_tensors=training * sum(each.requires_grad for each in held.values()),
            tied_bytes=tied_bytes,
        )
        for site, held, tied_bytes in zip(step.sites, step.weights, _tied_bytes(step), strict=True)
    ]


def _share(items: Iterable[T], chosen: Collection[T], size: Callable[[T], float]) -> float:
    sizes = {item: size(item) for item in items}
    return sum(each for item, each in sizes.items() if item in chosen) / (sum(sizes.values()) or 1)


def _tied_bytes(step: Step) -> list[int]:
    last_user = {node: index for index, site in enumerate(step.sites) for node in parameters_of(step.program, site)}
    tied_bytes = [0] * len(step.sites)
    for node, index in last_user.items():
        tied_bytes[index] += info(node).size_bytes * (node.target not in step.weights[index])
    return tied_bytes
