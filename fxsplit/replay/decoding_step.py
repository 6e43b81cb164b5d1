"""A padded step, cut into runs of ops on one device. It is made once, and serves all of a program's recordings."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.program import Program, alias_of, base_of, info, infos, op_name, written_bases
from fxsplit.capture.sizes import Shapes
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.outer_graph import Target
from fxsplit.lower.stage import lower_stage
from fxsplit.passes.experts import is_grouped_product
from fxsplit.replay.device_graphs import can_record
from fxsplit.replay.padding import TOKENS, NotReplayableError, PaddedStep, symbols_in
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.stage_graph import StageGraph

#: A window slides this many tokens along its buffer before it is copied back to the front.
WINDOW_ROOM = 128
#: A buffer has room for this many more tokens, or for a quarter more, if the answer may get that long.
_AHEAD = 256
#: Ops that look at their operands' values on the host, although the shapes of their results are known.
_READS_VALUES = re.compile(r"_?linalg_(?!\w*norm)|repeat_interleave\.\w*Tensor")


class Piece(NamedTuple):
    """A run of ops on one device. One that is not recorded runs op by op, between the graphs."""

    stage: StageGraph
    location: torch.device
    is_prologue: bool
    is_recorded: bool


class DecodingStep(PaddedStep):
    """Raises ``NotReplayableError`` unless the placed program can be replayed.

    Attributes:
        fits: The guard on its inputs' shapes.
        positions: The index among the inputs of each ``cached`` tensor.
        inputs_read: How many of the first inputs it takes to launch a step whose cache is in its buffers.
    """

    def __init__(self, program: Program, target: Target, fits: Callable[[Shapes], bool]) -> None:
        devices = {each for place in target.places.values() for each in place.devices}
        if target.is_compiled or any(len(place.devices) > 1 for place in target.places.values()):
            raise NotReplayableError("it is sharded, or goes to torch.compile")
        if not any(map(can_record, devices)) or not all(each.backend.runs_python for each in devices):
            raise NotReplayableError("its devices have no graphs")
        super().__init__(program, target.places)
        self.fits, self.output_device, self.inputs = fits, target.output_device, self.program.inputs
        self.accelerators = list({each.location for each in devices if each.is_accelerator})
        self.weights = {node: program.tensors[str(node.target)] for node in self.graph.find_nodes(op="get_attr")}
        self.layers = [node.target for node in self.places if isinstance(node.target, OpaqueLayer)]
        self.positions = [self.inputs.index(each.given) for each in self.cached]
        read = {at for at, node in enumerate(self.inputs) if any(user.op != "output" for user in node.users)}
        self.inputs_read = max(read.difference(self.positions), default=-1) + 1
        self.pieces = list(self._cut())
        self._check_writes(dict(zip(self.inputs, target.input_devices, strict=True)))

    def capacity(self, sizes: Mapping[str, int], most_steps: int) -> Batch:
        """The sizes to record with. Lengths are rounded up, so that similar calls can share a recording."""
        capacity, lengths = dict(sizes), dict.fromkeys(self.padded, False)
        lengths |= {info(each.whole).shape[TOKENS]: each.whole is not each.given for each in self.cached}
        for formula, is_appended in lengths.items():
            length = Batch(sizes).size(formula)
            wanted = length + is_appended * min(most_steps, max(_AHEAD, length // 4))
            spare = wanted + -wanted % max(64, 2 ** wanted.bit_length() // 8) - length
            capacity |= {symbol.name: sizes[symbol.name] + spare for symbol in symbols_in(formula) & self.padded}
        return Batch(capacity)

    def buffer_shapes(self, capacity: Batch) -> list[torch.Size]:
        shapes = [capacity.shape(each.whole) for each in self.cached]
        for each, shape in zip(self.cached, shapes, strict=True):
            shape[TOKENS] += each.slides * WINDOW_ROOM
        return list(map(torch.Size, shapes))

    def buffer_bytes(self, capacity: Batch, tensors: Sequence[torch.Tensor]) -> Counter[torch.device]:
        """What a recording takes for its copy of the cache that is among ``tensors``."""
        shapes = dict(zip(self.positions, self.buffer_shapes(capacity), strict=True))
        taken = Counter[torch.device]()
        for at in (*shapes, *self.program.written):
            taken[tensors[at].device] += shapes.get(at, tensors[at].shape).numel() * tensors[at].itemsize
        return taken

    def state(self) -> list[Any]:
        """The tensors whose addresses are in the graphs, and the settings of opaque layers."""
        return [*self.weights.values(), *(each for layer in self.layers for each in layer.recorded_state() or ())]

    def _cut(self) -> Iterator[Piece]:
        nodes, plain = [node for node in self.program.ops if node in self.places], set(self.prologue)
        for node in reversed(nodes):
            # A graph that returned a view of a weight would keep that weight's memory.
            is_for_plain = base_of(node).op == "get_attr" and plain.issuperset(node.users)
            if is_for_plain or _needs_host(node) or not can_record(self.places[node].device):
                plain |= {node, *(user for user in node.users if user.target is operator.getitem)}
        nodes.sort(key=lambda node: (node not in self.prologue, self.places[node].stage))
        for kind, run in groupby(nodes, lambda at: (self._location(at), at in self.prologue, at not in plain)):
            yield Piece(lower_stage(list(run), self.places, {}), *kind)

    def _check_writes(self, devices: Mapping[Node, torch.device]) -> None:
        """Pieces exchange copies, so a tensor that is written in place must stay within one, and on its device."""
        written = written_bases(self.graph)
        writers = {each.given: each.whole for each in self.cached if each.whole is not each.given}
        owners: dict[Node, Piece] = {}
        for piece in self.pieces:
            for base in written.intersection(map(base_of, (*piece.stage.inputs, *piece.stage.nodes))):
                is_elsewhere = devices.get(base, piece.location) != piece.location
                if owners.setdefault(base, piece) is not piece or piece.is_prologue or is_elsewhere:
                    raise NotReplayableError(f"{base.name} is written in place, and several pieces use it")
        finals = zip(reversed(self.written), reversed(self.leaves), strict=False)
        for given, node in (*writers.items(), *finals):
            if node in self.places and self._location(node) != devices[given]:
                raise NotReplayableError("its cache is on another device than its layer")

    def _location(self, node: Node) -> torch.device:
        return self.places[node].device.location


def _needs_host(node: Node) -> bool:
    """Whether the op may wait for its device, or run Python that a replay would skip."""
    op = node.target
    if isinstance(op, OpaqueLayer):
        return op.recorded_state() is None
    if not isinstance(op, OpOverload) or alias_of(node):
        return False
    has_mask = any(each.dtype == torch.bool for operand in node.all_input_nodes for each in infos(operand))
    is_masked_write = has_mask and op_name(node) == "index_put"
    return (
        op.namespace != "aten" or is_grouped_product(node) or is_masked_write or bool(_READS_VALUES.match(op.__name__))
    )
