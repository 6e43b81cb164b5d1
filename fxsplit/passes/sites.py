"""The *sites* of a model: the groups of ops that a plan places. Their names hold for all of the model's graphs.

A site begins with a call of a layer, which is a module that has no children or one with adapters, or with an op that
reads a parameter outside any such call. Other ops follow their latest operand. Ops that follow nothing, such as masks,
join their first user, and so do the views of a tensor that many ops read.
"""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn
from torch.fx import Node
from torch.jit import ScriptModule

from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.program import Program, alias_of, base_of, origin
from fxsplit.capture.tracing import named_tensors
from fxsplit.integrations import is_adapted_layer
from fxsplit.passes.blocks import Block, find_blocks
from fxsplit.passes.experts import is_grouped_product


@dataclass(frozen=True, eq=False)
class Site:
    """Ops that a plan puts on one device.

    Attributes:
        name: A module's or a parameter's path. Its later uses end in ``@1``, ``@2``.
        position: When its first own op ran.
    """

    name: str
    nodes: tuple[Node, ...]
    position: int = 0
    source: str = ""

    @property
    def path(self) -> str:
        return self.name.partition("@")[0]


def find_sites(program: Program, uncut: Collection[nn.Module] = ()) -> list[Site]:
    """The program's sites in topological order. Each call of a module in ``uncut`` is one site."""
    is_atom = functools.cache(lambda call: call.module in uncut or _is_indivisible(call.module))
    # For each op, the outermost module call around it that cannot be cut.
    atom_of = {node: call for node in program.ops if (call := next(filter(is_atom, origin(node).calls), None))}
    atoms: dict[Call, list[Node]] = {}
    for node, call in atom_of.items():
        atoms.setdefault(call, []).append(node)
    blocks = find_blocks(program, atoms.values())

    starts: list[Site] = []
    index_of: dict[Node, int] = {}
    weights = {node: str(node.target) for node in program.graph.nodes if program.is_parameter(node)}
    uses: Counter[str] = Counter()
    waiting: dict[Node, int] = {}
    known = ChainMap(index_of, waiting)
    for block in blocks:
        if start := _start(block, atom_of, weights, uses):
            starts.append(start)
            index_of.update(dict.fromkeys(block.nodes, len(starts) - 1))
        elif earlier := [known[node] for node in block.after if node in known]:
            is_view = len(block.nodes) == 1 and _is_shared_view(block.nodes[0], waiting)
            (waiting if is_view else index_of).update(dict.fromkeys(block.nodes, max(earlier)))
        elif weight := next(
            (weights[each] for node in block.nodes for each in node.all_input_nodes if each in weights), None
        ):
            weights.update(dict.fromkeys(block.nodes, weight))
    starts = starts or [Site("", ())]
    _join_first_users(blocks, index_of, len(starts) - 1)

    members: list[list[Node]] = [[] for _ in starts]
    for node in program.ops:
        members[index_of[node]].append(node)
    return [replace(start, nodes=tuple(nodes)) for start, nodes in zip(starts, members, strict=True)]


def layers_of(model: nn.Module, uncut: Collection[nn.Module]) -> dict[str, str]:
    """For each parameter and buffer, the path of the outermost module around it that no cut enters, or of its owner."""
    layers = {name: name.rpartition(".")[0] for name, _ in named_tensors(model)}
    for path, module in reversed(list(model.named_modules())):
        if module in uncut or is_adapted_layer(module):
            inside = [*module.named_parameters(path), *module.named_buffers(path)]
            layers |= {name: path for name, _ in inside if name in layers}
    return layers


def _is_shared_view(node: Node, waiting: Collection[Node]) -> bool:
    """Whether it is one of many views of a tensor, such as a rotary table, which is best sent once and whole."""
    base = alias_of(node)
    return (
        base is not None
        and (base in waiting or len(base.users) > 1)
        and all(user.op != "output" for user in node.users)
    )


def _is_indivisible(module: nn.Module) -> bool:
    return isinstance(module, ScriptModule) or next(module.children(), None) is None or is_adapted_layer(module)


def _start(block: Block, atom_of: Mapping[Node, Call], weights: Mapping[Node, str], uses: Counter[str]) -> Site | None:
    """The site that ``block`` begins, if it does."""
    # An expert layer is named for its weights, and not for its activation function.
    nodes = list(filter(is_grouped_product, block.nodes)) or block.nodes
    for node in nodes:
        if call := atom_of.get(node):
            return Site(call.name, (), origin(node).position, call.source or origin(node).source)
    for node in nodes:
        operands = [base_of(each) if is_grouped_product(node) else each for each in node.all_input_nodes]
        named = [weights[operand] for operand in operands if operand in weights]
        if named and any(operand not in weights and operand.op != "get_attr" for operand in node.all_input_nodes):
            name = f"{named[0]}@{uses[named[0]]}" if uses[named[0]] else named[0]
            uses[named[0]] += 1
            return Site(name, (), origin(node).position, origin(node).source)
    return None


def _join_first_users(blocks: Sequence[Block], index_of: dict[Node, int], last: int) -> None:
    first_user: dict[Node, int] = {}
    for block in reversed(blocks):
        head = block.nodes[0]
        if head not in index_of:
            index_of.update(dict.fromkeys(block.nodes, first_user.get(head, last)))
        for earlier in block.after:
            first_user[earlier] = min(first_user.get(earlier, last), index_of[head])
