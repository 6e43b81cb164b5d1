"""A program's sites as a chain that ranks can cut anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from fxsplit import solve
from fxsplit.capture.program import Program, info
from fxsplit.measure.formulation import Step
from fxsplit.passes.sites import Site
from fxsplit.ranks.stages import Dependencies


def join_sites(step: Step) -> tuple[Step, list[int]]:
    """Join sites so that each has a parameter, as each rank's optimizer must. Also gives each one's new position."""
    joined_at, count = [], 0
    for site in step.sites:
        count += bool(parameters_of(step.program, site))
        joined_at.append(max(count - 1, 0))
    members: list[list[int]] = [[] for _ in range(joined_at[-1] + 1)]
    for index, position in enumerate(joined_at):
        members[position].append(index)
    joined = replace(
        step,
        sites=[
            replace(step.sites[each[0]], nodes=tuple(node for index in each for node in step.sites[index].nodes))
            for each in members
        ],
        weights=[{name: held for index in each for name, held in step.weights[index].items()} for each in members],
        allowed=[frozenset({0})] * len(members),
    )
    return joined, joined_at


def chain_values(step: Step, dependencies: Dependencies) -> Iterator[solve.Value]:
    """What would cross a cut. A rank talks only to its neighbours, so a value visits every site up to its last user."""
    last = len(step.sites) - 1
    site_of = dependencies.with_late_views({node: at for at, site in enumerate(step.sites) for node in site.nodes})
    for node in filter(dependencies.heavy.__contains__, step.program.ops):
        visited = range(site_of[node] + 1, max((site_of.get(user, last) for user in node.users), default=0) + 1)
        if visited and "tensor" in node.meta:
            tensor = info(node)
            value = solve.Value(site_of[node], tuple(visited), tensor.size_bytes, label=str(tensor))
            yield replace(value, differentiable=tensor.requires_grad)
    # Empty values keep the sites in order, even where one does not read the one before it.
    yield from (solve.Value(site, (site + 1,), 0, differentiable=False) for site in range(last))


def parameters_of(program: Program, site: Site) -> list[Node]:
    return [each for node in site.nodes for each in node.all_input_nodes if program.is_parameter(each)]
