"""Which part of a program can run one micro-batch at a time, and along which dimension.

A program alternates between phases. Even ones run once on the whole batch, and odd ones are pipelined:

    0  masks, casts of weights      1  embeddings ... head, each sample's loss      2  the mean
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from fxsplit.capture.program import Program, Size, base_of, descendants, info, infos, writes
from fxsplit.passes.blocks import Block, find_blocks
from fxsplit.passes.samples import Division, Layout, divide


@dataclass(frozen=True)
class Batching:
    """
    Attributes:
        size: The number of samples; ``example`` is that of the traced call.
        divisions: The nodes that run on micro-batches.
        main: The pipelined phase with the most work, and ``share`` its part of all the work.
        mixing: The first node that needs the whole batch from a pipelined phase, with more such work to come.
    """

    size: Size = 1
    example: int = 1
    divisions: Mapping[Node, Division] = field(default_factory=dict)
    phases: Mapping[Node, int] = field(default_factory=dict)
    main: int = 1
    share: float = 0.0
    mixing: Node | None = None

    def phase(self, node: Node) -> int:
        return self.phases.get(node, 0)

    def is_main(self, node: Node) -> bool:
        return self.phase(node) == self.main


def find_batching(program: Program, whole: Collection[Node] = ()) -> Batching:
    """The best way to divide the program's inputs. The nodes in ``whole`` are left undivided."""
    blocks = find_blocks(program)
    best = None
    for size, example, dim in _candidates(program):
        found = _Search(program, blocks, whole, size, dim).run(example)
        # Any proven division is exact. A later dimension is less likely the batch, so if it too empties the pipeline,
        # it must be much better.
        if best is None or found.share > max(best.share * (2 if found.mixing else 1), 0.5):
            best = found
        if best.share > 0.5 and not best.mixing:
            break
    return best or Batching()


def _candidates(program: Program) -> Iterator[tuple[Size, int, int]]:
    shapes = [info(node) for node in program.inputs]
    sizes = ((each.shape[dim], each.example[dim], dim) for dim in (0, 1) for each in shapes if len(each.shape) > dim)
    return iter(dict.fromkeys(sizes))


class _Search:
    """Follows the samples from the inputs. A wrong guess about where they are costs speed, never exactness."""

    def __init__(self, program: Program, blocks: list[Block], whole: Collection[Node], size: Size, dim: int) -> None:
        self._program, self._blocks, self._whole, self._size, self._dim = program, blocks, whole, size, dim
        parameters = filter(program.is_parameter, program.graph.nodes)
        self._weights = descendants(program.graph, parameters) - descendants(program.graph, program.inputs)
        self._filled = {base_of(target) for node in program.ops for target in writes(node)}
        self._layouts: dict[Node, Layout] = {}
        self._layouts |= {node: layout for node in program.inputs if (layout := self._guess(node))}
        self._forms: dict[Node, Layout | None] = {}
        self._divisions: dict[Node, Division] = {}
        self._phases: dict[Node, int] = {}

    def run(self, example: int) -> Batching:
        if example < 2:
            return Batching(share=1.0 if self._is_all_batch_first() else 0.0)
        for block in self._blocks:
            self._place(block)
        work: Counter[int] = Counter()
        for node in self._program.ops:
            if self._uses_weights(node) and node not in self._weights:
                work[self._phases[node]] += sum(each.size_bytes for each in infos(node))
        main = max((phase for phase in work if phase % 2), key=work.__getitem__, default=1)
        share = work[main] / max(work.total(), 1)
        return Batching(self._size, example, self._divisions, self._phases, main, share, self._first_mixing())

    def _is_all_batch_first(self) -> bool:
        return all(info(node).example[:1] in ((), (1,)) for node in self._program.inputs)

    def _place(self, block: Block) -> None:
        phase = max((self._phases[node] for node in block.after), default=0)
        divisible = not any(writes(node) or node in self._whole for node in block.nodes)
        for node in block.nodes:
            division = self._divide(node)
            if layout := division.result if division else self._guess(node):
                self._layouts[node] = layout
            # Cheap work on the inputs, such as building a mask, is better done once.
            worthwhile = self._uses_weights(node) or any(each in self._divisions for each in node.all_input_nodes)
            if division and divisible and worthwhile and self._claim(node, division):
                self._divisions[node] = division
        pipelined = block.nodes[0] in self._divisions
        self._phases.update(dict.fromkeys(block.nodes, phase + (phase % 2 != pipelined)))

    def _divide(self, node: Node) -> Division | None:
        divided = [operand for operand in node.all_input_nodes if operand in self._divisions]
        for operand in divided[:1] or [operand for operand in node.all_input_nodes if operand in self._layouts]:
            division = divide(node, operand, self._layouts[operand])
            if division and all(division.operands.get(each) == self._layouts[each] for each in divided):
                return division
        return None

    def _claim(self, node: Node, division: Division) -> bool:
        """A stage has one form of each tensor, so all who read a tensor must divide it alike."""
        forms = {operand: division.operands.get(operand) for operand in node.all_input_nodes}
        if any(self._forms.get(operand, form) != form for operand, form in forms.items()):
            return False
        self._forms |= forms
        return True

    def _guess(self, node: Node) -> Layout | None:
        """Where the samples seem to be in an input, a tensor that is filled in place, or a mixing op's result."""
        known = [self._layouts[operand] for operand in node.all_input_nodes if operand in self._layouts]
        if "tensor" not in node.meta or not (known or node.op == "placeholder" or node in self._filled):
            return None
        shape = info(node).shape
        for layout in (*known, Layout(self._dim), *map(Layout, range(len(shape)))):
            if layout.dim < len(shape) and shape[layout.dim] == layout.outer * self._size * layout.inner:
                return layout
        return None

    def _uses_weights(self, node: Node) -> bool:
        return any(operand in self._weights for operand in node.all_input_nodes)

    def _first_mixing(self) -> Node | None:
        ops = self._program.ops
        last = max((index for index, node in enumerate(ops) if self._uses_weights(node)), default=0)
        drains = (
            node
            for node in ops[:last]
            if node not in self._divisions and any(operand in self._divisions for operand in node.all_input_nodes)
        )
        return next(drains, None)
