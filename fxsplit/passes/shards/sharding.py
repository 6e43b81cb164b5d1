"""Follows one axis through a program, and gives a division to each op that a group's devices can share.

Any other op runs once, on one device, with whole operands. So a wrong guess about where the samples, rows or tokens
are costs speed, never exactness.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import (
    Program,
    alias_of,
    arguments,
    base_of,
    descendants,
    info,
    infos,
    op_name,
    origin,
    rank_of,
    writes,
    written_bases,
)
from fxsplit.passes.batching import Batching, returned_views
from fxsplit.passes.blocks import find_blocks
from fxsplit.passes.division import FACTORIES, divide, quotient
from fxsplit.passes.placements import MEAN, PARTIAL, Division, Joint, Share
from fxsplit.passes.shards.windows import item_of_split, spatial_dims, windowed
from fxsplit.solve import Axis

#: The ops that do most of a model's arithmetic, behind which copies can hide.
_HEAVY = re.compile(r"linear|addmm|matmul|b?mm|einsum|conv.*|scaled_dot_product_attention|lstm|gru|rnn_.*")
#: A sequence that is this many times shorter than the longest, such as a video's prompt, is left whole.
_SHORT_SEQUENCE = 16


@dataclass(frozen=True, eq=False)
class Sharding:
    """How a program's ops run on groups of devices.

    Attributes:
        gathered: The divided ops whose results leave their stage. Those are made whole at once, and later ops read
            that tensor, so that a hook on it sees all of its gradient.
        written: The nodes whose memory is written in place.
    """

    divisions: Mapping[Node, Division] = field(default_factory=dict)
    gathered: frozenset[Node] = frozenset()
    written: frozenset[Node] = frozenset()

    def share_of(self, node: Node) -> Share | None:
        """The share that each device holds of a node's result. None if one device holds it whole."""
        result = self.divisions[node].result if node in self.divisions else None
        return result if isinstance(result, Share) and node not in self.gathered else None


def is_heavy(node: Node) -> bool:
    return bool(_HEAVY.fullmatch(op_name(node)))


def as_one_microbatch(program: Program) -> Batching:
    """Puts the program into a pipeline of one micro-batch, whose backward then runs on one thread, in a fixed order.

    Left outside are views that are returned, results that are filled in place, and updates of state that the model
    reads, since a pipeline may run again.
    """
    outside = returned_views(program)
    for group, later_readers in write_groups(program.graph):
        bases = [{base_of(each) for each in writes(node)} for node in (*group, *later_readers)]
        if any(base.op != "call_function" for base in bases[len(group) - 1]) and not set.intersection(*bases):
            outside.update(group)
    blocks, written, phases = find_blocks(program), written_bases(program.graph), dict[Node, int]()
    while True:
        for block in blocks:
            phase = max((phases[node] for node in block.after), default=0)
            phases.update(dict.fromkeys(block.nodes, phase + (phase % 2 != outside.isdisjoint(block.nodes))))
        filled = (node for node in phases if written and phases[node] % 2 and base_of(node) in written)
        if not (leaving := [node for node in filled if any(phases.get(user) != phases[node] for user in node.users)]):
            return Batching(phases=phases)
        outside.update(leaving)


def find_sharding(
    program: Program, axis: Axis | None, batching: Batching, stages: Mapping[Node, Hashable], uncut: Collection[object]
) -> Sharding:
    """``stages`` has the stage of each op that is on a group. Calls of the modules in ``uncut`` are left whole."""
    where = {node: (batching.phase(node), stage) for node, stage in stages.items() if batching.phase(node) % 2}
    able = [node for node in program.ops if node in where and axis and _can_divide(node, uncut)]
    if batching.divisions:
        divisions = _of_microbatches(able, batching) if axis == "samples" else {}
    else:
        divisions = _AxisSearch(program, axis, able, where).run()
    shares = (node for node, each in divisions.items() if isinstance(each.result, Share))
    gathered = frozenset(node for node in shares if any(where.get(user) != where[node] for user in node.users))
    return Sharding(divisions, gathered, frozenset(written_bases(program.graph)))


def _can_divide(node: Node, uncut: Collection[object]) -> bool:
    """Another library's op may need its weights where they are."""
    if node.target is operator.getitem:
        return _can_divide(node.all_input_nodes[0], uncut)
    is_plain = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    is_empty = any(0 in each.example for at in (node, *node.all_input_nodes) for each in infos(at))
    is_kept = bool(uncut) and any(call.module in uncut for call in origin(node).calls)
    return bool(is_plain or node.meta.get("elementwise")) and not is_empty and not is_kept


def _of_microbatches(nodes: Collection[Node], batching: Batching) -> dict[Node, Division]:
    """A micro-batch's samples are divided again in the same way, unless some ops keep them apart only together."""
    divisions = {node: batching.divisions[node] for node in nodes}
    is_plain = all(any(divide(at, *pair) == each for pair in each.shares.items()) for at, each in divisions.items())
    return divisions if is_plain and not batching.is_along_tokens else {}


class _AxisSearch:
    def __init__(self, program: Program, axis: Axis | None, nodes: list[Node], where: Mapping[Node, Hashable]) -> None:
        self._axis, self._nodes, self._able, self._where = axis, nodes, set(nodes), where
        self._from_inputs = descendants(program.graph, program.inputs)
        firsts = Counter(info(each).shape[0] for each in program.inputs if info(each).example[:1] > (0,))
        self._batch = max(firsts, key=firsts.__getitem__, default=1)
        sequences = (info(node).example[:-1] for node in nodes if op_name(node) == "linear" and rank_of(node) > 2)
        self._longest = max(map(max, sequences), default=0)
        written = written_bases(program.graph)
        #: For each tensor that is written in place, the nodes that share its memory.
        self._aliases: dict[Node, list[Node]] = {base: [] for base in written}
        for node in program.ops if written else ():
            self._aliases.get(base_of(node), []).append(node)
        self._divisions: dict[Node, Division] = {}
        self._shares: dict[Node, Share] = {}

    def run(self) -> dict[Node, Division]:
        for node in self._nodes:
            if node in self._aliases:
                self._adopt(self._written_in_parts(node))
            elif base_of(node) not in self._aliases and (division := self._division(node)):
                self._adopt({node: division})
        return self._divisions

    def _adopt(self, divisions: Mapping[Node, Division]) -> None:
        self._divisions |= divisions
        self._shares |= {node: each.result for node, each in divisions.items() if isinstance(each.result, Share)}

    def _division(self, node: Node) -> Division | None:
        """The division that takes an operand as it is, or else one that starts to divide here."""
        for operand in node.all_input_nodes:
            if operand in self._shares and (division := _divide(node, operand, self._shares[operand])):
                return division
        whole = next((each for each in node.all_input_nodes if each in self._from_inputs), None)
        if whole is None or "tensor" not in whole.meta:
            return None
        for share in self._guesses(node, whole):
            division = _divide(node, whole, share) if info(whole).example[share.dim] > 1 else None
            if division and isinstance(division.result, Share):
                return division
        return None

    def _guesses(self, node: Node, operand: Node) -> Iterator[Share]:
        """Where the axis seems to be in a whole operand. Cheap ops, such as those that build a mask, stay whole."""
        shape, example, name = info(operand).shape, info(operand).example, op_name(node)
        if self._axis == "rows" and (dims := spatial_dims(node)):
            # Slices of the last dimension lie far apart in memory.
            yield Share(max(dims, key=lambda dim: example[dim] * (1 if dim == dims[-1] else 4)))
        elif self._axis == "tokens" and len(shape) > 2 and name in ("linear", "layer_norm", "rms_norm", "matmul"):
            dim = max(range(len(shape) - 1), key=example.__getitem__)
            yield from [Share(dim)] * (_SHORT_SEQUENCE * example[dim] >= self._longest)
        elif self._axis == "samples" and self._batch != 1 and (is_heavy(node) or name.endswith("_norm")):
            yield from (Share(dim) for dim, size in enumerate(shape[:2]) if size == self._batch)
            if shape and (inner := quotient(shape[0], self._batch)):
                yield Share(0, inner=inner)

    def _written_in_parts(self, base: Node) -> dict[Node, Division]:
        """A tensor that is written is divided only if each device can make all the writes to its own share."""
        aliases = self._aliases[base]
        readers = {user for node in aliases for user in node.users}.difference(aliases)
        last_write = max((node for node in aliases if writes(node)), default=None)
        places = {(self._where.get(node), origin(node).checkpoint) for node in aliases}
        is_local = len(places) == 1 and all(self._where.get(node) == self._where[base] for node in readers)
        is_local &= self._able.issuperset(aliases)
        # A part's reshape may be a view where the whole's was a copy, so nothing may read it before the last write.
        if not (is_local and last_write and all(node > last_write and not writes(node) for node in readers)):
            return {}
        for first in self._first_divisions(base):
            found = {base: first}
            for node in aliases[1:]:
                parent = alias_of(node)
                assert parent is not None
                if not isinstance(share := found[parent].result, Share):
                    break
                division = divide(node, parent, share)
                if not division or not isinstance(division.result, Share) or {*writes(node)} - {parent}:
                    break
                found[node] = division
            else:
                return found
        return {}

    def _first_divisions(self, base: Node) -> Iterator[Division]:
        """A blank tensor is divided as the latest divided one is, along any dimension of the same length."""
        if op_name(base) in FACTORIES - {"arange"} and self._shares:
            latest, share = next(reversed(self._shares.items()))
            dims = (dim for dim, size in enumerate(info(base).shape) if size == infos(latest)[0].shape[share.dim])
            yield from (Division({}, Share(dim, share.outer, share.inner)) for dim in dims)
        elif base.target is not operator.getitem and (division := self._division(base)):
            yield division


def _divide(node: Node, operand: Node, share: Share) -> Division | None:
    """Like ``divide``, also for ops that need an exchange between the parts."""
    name, named = op_name(node), arguments(node)
    if node.target is operator.getitem:
        return item_of_split(node, share.dim) or divide(node, operand, share)
    is_first = operand is node.args[0] and operand not in node.args[1:]
    if is_first and _has_statistics(name, named, share.dim) and info(node).dtype == info(operand).dtype:
        return Joint({operand: share}, share)
    if writes(node):
        return None
    if (division := divide(node, operand, share)) and PARTIAL not in division.operands.values():
        return division
    if name in ("sum", "mean") and share.dim in {dim % rank_of(operand) for dim in named.get("dim") or [share.dim]}:
        return Division({operand: share}, PARTIAL if name == "sum" else MEAN)
    if name.startswith("adaptive_avg_pool") and share.dim >= rank_of(node) - int(name[-2]):
        return Division({operand: share}, MEAN) if info(node).shape[share.dim] == 1 else None
    return windowed(node, operand, share.dim) if infos(node) else None


def _has_statistics(name: str, named: Mapping[str, object], dim: int) -> bool:
    """Whether the op computes or draws one value for each channel, which all the slices of ``dim`` then use."""
    if name == "batch_norm":
        return bool(named["training"]) and dim != 1
    return dim > 1 and (name in ("group_norm", "feature_dropout") or bool(named.get("use_input_stats")))
