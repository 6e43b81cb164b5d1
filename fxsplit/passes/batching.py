"""Which part of a program can run one micro-batch at a time, and along which dimension.

A program alternates between phases. Even ones run once on the whole batch, and odd ones are pipelined:

    0  masks, casts of weights      1  embeddings ... head, each sample's loss      2  the mean

A micro-batch is some of the samples, or in a causal model, a run of tokens of every sample.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from torch.fx import Node

from fxsplit.capture.program import (
    Program,
    Size,
    arguments,
    bytes_of,
    descendants,
    info,
    op_name,
    views_to_base,
    writes,
    written_bases,
)
from fxsplit.passes.attention import Causal, Check, find_causal
from fxsplit.passes.blocks import Block, find_blocks
from fxsplit.passes.division import divide
from fxsplit.passes.placements import Division, Placement, Share

#: Tokens are not divided for a smaller share of the work.
_LEAST_TOKEN_SHARE = 0.3


@dataclass(frozen=True)
class Batching:
    """One way to divide a program into micro-batches.

    Attributes:
        size: The number of samples, or of each sample's tokens, as a formula. ``example`` is its traced value.
        divisions: The nodes that run on micro-batches.
        main: The pipelined phase with the most work, and ``share`` its part of all the work.
        mixing: The first node that empties the pipeline, by needing the whole batch before the last layer has run.
        causal: The divided ops that read earlier micro-batches.
        tokens: How to make more micro-batches than there are samples, if ``with_tokens`` has found a way.
    """

    size: Size = 1
    example: int = 1
    divisions: Mapping[Node, Division] = field(default_factory=dict)
    phases: Mapping[Node, int] = field(default_factory=dict)
    main: int = 1
    share: float = 0.0
    mixing: Node | None = None
    causal: Mapping[Node, Causal] = field(default_factory=dict)
    tokens: Batching | None = None

    def into(self, count: int) -> Batching:
        """The batching that divides the traced call into ``count`` micro-batches."""
        return self.tokens if self.tokens and count > self.example else self

    def phase(self, node: Node) -> int:
        return self.phases.get(node, 0)

    def is_main(self, node: Node) -> bool:
        return self.phase(node) == self.main

    @property
    def is_along_tokens(self) -> bool:
        return bool(self.causal)

    def checks(self, nodes: Collection[Node]) -> list[Check]:
        """What a call must check before it divides ``nodes``."""
        return list(dict.fromkeys(each.check for node, each in self.causal.items() if each.check and node in nodes))


def find_batching(program: Program, whole: Collection[Node] = ()) -> Batching:
    """The best way to divide the program's inputs. The nodes in ``whole`` are left undivided."""
    blocks = find_blocks(program)
    best = None
    for size, example, dim in _candidates(program):
        found = _Search(program, blocks, whole, size, dim).run(example)
        # Every candidate is exact. A later one is less likely to be the batch, so if it empties the pipeline too,
        # it is taken only if it pipelines twice as much.
        if best is None or found.share > max(best.share * (2 if found.mixing else 1), 0.5):
            best = found
        if best.share > 0.5 and not best.mixing:
            break
    return best or Batching()


def with_tokens(program: Program, samples: Batching, whole: Collection[Node] = ()) -> Batching:
    """``samples``, and the way to divide the program along its tokens, if that pipelines a good part of it."""
    tokens = _along_tokens(program, whole)
    if tokens is None:
        return samples
    # With a single sequence, the search for samples may have followed its tokens instead. That is then dropped.
    return replace(samples if samples.share > tokens.share / 2 else Batching(share=1.0), tokens=tokens)


def returned_views(program: Program) -> set[Node]:
    """The views through which a result shares memory with another result, an input or a buffer.

    They must be made from the whole tensor, where it is, for a write to one to reach the others.
    """
    chains: dict[Node, dict[Node, set[Node]]] = {}
    for result in (each for each in program.returned if isinstance(each, Node)):
        *between, base = views_to_base(result)
        chains.setdefault(base, {})[result] = set(between)
    views: set[Node] = set()
    for base, results in chains.items():
        is_nested = base in results or any(each in results[other] - {other} for each in results for other in results)
        # Slices that later ops read too, as a VAE's mean and variance, stay in the pipeline and come back as copies.
        is_final = all(len(each.users) == 1 for each in results)
        if base.op != "call_function" or (len(results) > 1 and (is_nested or is_final)):
            views.update(*results.values())
    return views


def _along_tokens(program: Program, whole: Collection[Node]) -> Batching | None:
    causal = find_causal(program)
    if not causal:
        return None
    ((size, example), _), *_ = Counter(each.tokens for each in causal.values()).most_common()
    # Masks are checked before a pipeline starts, so they must exist by then.
    masks = {node: [mask.node for mask in each.check.masks] for node, each in causal.items() if each.check}
    blocks, whole = find_blocks(program), {*whole, *chain.from_iterable(masks.values())}
    while True:
        found = _Search(program, blocks, whole, size, 1, causal).run(example)
        early = [
            node for node in found.causal if any(found.phase(at) > found.phase(node) for at in masks.get(node, ()))
        ]
        if not early:
            break
        whole.update(early)
    return found if found.share > _LEAST_TOKEN_SHARE and any(map(found.is_main, found.causal)) else None


def _candidates(program: Program) -> Iterator[tuple[Size, int, int]]:
    shapes = [info(node) for node in program.inputs]
    sizes = ((each.shape[dim], each.example[dim], dim) for dim in (0, 1) for each in shapes if len(each.shape) > dim)
    return iter(dict.fromkeys(sizes))


class _Search:
    """Follows the samples from the inputs. A wrong guess about where they are costs speed, never exactness."""

    def __init__(
        self,
        program: Program,
        blocks: list[Block],
        whole: Collection[Node],
        size: Size,
        dim: int,
        causal: Mapping[Node, Causal] | None = None,
    ) -> None:
        self._program, self._blocks, self._size, self._dim = program, blocks, size, dim
        self._whole = returned_views(program).union(whole)
        self._causal = {node: each for node, each in (causal or {}).items() if each.tokens[0] == size}
        parameters = filter(program.is_parameter, program.graph.nodes)
        self._weights = descendants(program.graph, parameters) - descendants(program.graph, program.inputs)
        self._filled = written_bases(program.graph)
        #: Where the samples are in each tensor, or seem to be.
        self._shares: dict[Node, Share] = {}
        self._shares |= {node: share for node in program.inputs if (share := self._guess(node))}
        #: The placement of each tensor that a divided op reads or makes.
        self._placements: dict[Node, Placement] = {}
        self._divisions: dict[Node, Division] = {}
        self._phases: dict[Node, int] = {}

    def run(self, example: int) -> Batching:
        if example < 2:
            # One sample shows no mixing, but batch norm is known to mix those of a larger batch.
            norms = (node for node in self._program.ops if op_name(node) == "batch_norm")
            mixing = next((node for node in norms if arguments(node)["training"]), None)
            return Batching(share=1.0 if self._is_all_batch_first() else 0.0, mixing=mixing)
        for block in self._blocks:
            self._place(block)
        work: Counter[int] = Counter()
        for node in self._program.ops:
            if self._uses_weights(node) and node not in self._weights:
                work[self._phases[node]] += bytes_of(node)
        main = max((phase for phase in work if phase % 2), key=work.__getitem__, default=1)
        share = work[main] / max(work.total(), 1)
        causal = {node: each for node, each in self._causal.items() if self._divisions.get(node) is each.division}
        return Batching(self._size, example, self._divisions, self._phases, main, share, self._first_mixing(), causal)

    def _is_all_batch_first(self) -> bool:
        return all(info(node).example[:1] in ((), (1,)) for node in self._program.inputs)

    def _place(self, block: Block) -> None:
        """A block's nodes are all divided, or none is."""
        phase = max((self._phases[node] for node in block.after), default=0)
        known = block.composite.divisions(self._shares) if block.composite else {}
        known = known if all(self._agrees(node, each) for node, each in known.items()) else {}
        found: dict[Node, Division] = {}
        for node in block.nodes:
            if division := known.get(node) or self._divide(node):
                found[node] = division
            if isinstance(share := division.result if division else self._guess(node), Share):
                self._shares[node] = share
        # Cheap work on the inputs, such as building a mask, is better done once.
        worthwhile = any(self._uses_weights(node) or self._divided_operands(node) for node in block.nodes)
        divisible = all(node in found and not writes(node) and node not in self._whole for node in block.nodes)
        # What is made from weights alone, such as a bias for each pair of positions, has no tokens to follow.
        divisible &= not (self._causal and block.nodes[-1] in self._weights)
        if pipelined := worthwhile and divisible and self._claim(found):
            self._divisions |= found
        self._phases.update(dict.fromkeys(block.nodes, phase + (phase % 2 != pipelined)))

    def _divide(self, node: Node) -> Division | None:
        if (causal := self._causal.get(node)) and self._agrees(node, causal.division):
            return causal.division
        with_shares = [operand for operand in node.all_input_nodes if operand in self._shares]
        for operand in [each for each in with_shares if each in self._divisions][:1] or with_shares:
            division = divide(node, operand, self._shares[operand])
            if division and isinstance(division.result, Share) and self._agrees(node, division):
                return division
        return None

    def _divided_operands(self, node: Node) -> list[Node]:
        return [operand for operand in node.all_input_nodes if operand in self._divisions]

    def _agrees(self, node: Node, division: Division) -> bool:
        return all(division.of(each) == self._divisions[each].result for each in self._divided_operands(node))

    def _claim(self, divisions: Mapping[Node, Division]) -> bool:
        """Adopt the divisions, unless one wants a tensor in another placement than its other readers do."""
        wanted = {node: division.result for node, division in divisions.items()}
        for node, division in divisions.items():
            for operand in node.all_input_nodes:
                placement = division.of(operand)
                if wanted.setdefault(operand, self._placements.get(operand, placement)) != placement:
                    return False
        self._placements |= wanted
        return True

    def _guess(self, node: Node) -> Share | None:
        """Where the samples seem to be in an input, a tensor that is filled in place, or a mixing op's result."""
        known = [self._shares[operand] for operand in node.all_input_nodes if operand in self._shares]
        # A sequence may be put together from several inputs, such as a picture and a question.
        is_sequence = bool(self._causal) and node not in self._weights
        if "tensor" not in node.meta or not (known or is_sequence or node.op == "placeholder" or node in self._filled):
            return None
        shape = info(node).shape
        for share in (*known, Share(self._dim), *map(Share, range(len(shape)))):
            if share.dim < len(shape) and shape[share.dim] == share.outer * self._size * share.inner:
                return share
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
