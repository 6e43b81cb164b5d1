"""What one process can run, and ranks cannot. KV caches are left out of the results, and the rest is refused."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from fxsplit.capture.kv_caches import optimize_caches
from fxsplit.capture.packing import Packing
from fxsplit.capture.program import Program, alias_of, copied, info, writes, written_bases
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.integrations import OpaqueLayer
from fxsplit.ranks.retired import is_retired
from fxsplit.weights.sharing import overlapping

#: Takes a cache's place in the results. A decoding loop would pass None on, and generate wrong tokens.
NO_CACHE = "<ranks keep no KV cache>"


def needs_a_graph(reason: object) -> FxsplitError:
    return FxsplitError(
        f"The model {reason}, so a graph of it would not give the same results, and ranks run only graphs. "
        "Change that, or use fxsplit.compile in one process, which can run the model's own Python."
    )


def for_ranks(program: Program, model: nn.Module) -> Program:
    """A copy of ``program`` without the KV cache that it builds. Raises FxsplitError if ranks cannot run it."""
    held, written = dict(named_tensors(model)), {node.target for node in written_bases(program.graph)}
    for name, tensor in program.tensors.items():
        if name not in held and (tensor.requires_grad or is_retired(tensor) or name in written):
            raise FxsplitError(
                f"The call trains or changes a tensor of shape {list(tensor.shape)} that it does not reach through the "
                "model. Make it a parameter or buffer of the model, and use it in forward."
            )
    groups = overlapping(held.values())
    if shared := [name for name, each in held.items() if each in groups and (each.requires_grad or name in written)]:
        raise FxsplitError(
            f"{shared[0]} overlaps another of the model's tensors in memory, which ranks cannot keep. "
            "Use one Parameter in both places, or give each its own memory with .clone()."
        )
    if node := next((node for node in program.inputs if program.training and info(node).requires_grad), None):
        raise FxsplitError(f"The input {node.target} requires a gradient, which ranks do not return. Detach it.")
    if node := next((node for node in program.ops if isinstance(node.target, OpaqueLayer)), None):
        raise FxsplitError(f"Ranks cannot run quantized layers, such as {node.name}. Use fxsplit.compile.")
    if program.results.stores:
        raise FxsplitError("The model stores a tensor in an attribute, which ranks cannot do. Return it instead.")
    return _without_cache(copied(program))


def _without_cache(program: Program) -> Program:
    packing = program.results
    if packing.kinds:
        leaves = (NO_CACHE if at in packing.references else leaf for at, leaf in enumerate(program.returned))
        program.output.args = (tuple(leaves),)
        packing = Packing(packing.structure.children[0], own_leaves=packing.own_leaves)
    # The views of the keys that a sliding window's cache takes would keep tp from dividing attention.
    for node in reversed(program.ops):
        if alias_of(node) and not (node.users or writes(node)):
            program.graph.erase_node(node)
    return optimize_caches(replace(program, results=packing, cache_bytes={}), may_defer=False)
