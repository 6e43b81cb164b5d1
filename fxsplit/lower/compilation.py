"""Hands a stage's ops to ``torch.compile``, one repeated layer at a time.

Equal layers are then compiled once. It also saves memory: compiled code returns all its gradients at the end of its
backward, so a stage that was compiled whole would hold a second copy of them.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fxsplit._compat.dynamo import Compiler
from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.program import Program, alias_of, info, op_name, origin
from fxsplit.devices import is_plain
from fxsplit.lower.bindings import name_ops
from fxsplit.lower.partition import CompiledPart, Place
from fxsplit.runtime.stage_graph import StageGraph

_COMPILED: weakref.WeakValueDictionary[Hashable, Callable[..., Any]] = weakref.WeakValueDictionary()


def with_compilers(program: Program, places: Mapping[Node, Place], around: Compiler | None) -> dict[Node, Place]:
    """Mark the ops that the user has asked to compile, as far as they can be. ``around`` applies to all of them."""
    marked = dict(places)
    streamed = {node for node in program.graph.find_nodes(op="get_attr") if not is_plain(program.tensors[node.target])}
    for node in program.ops:
        place, compiler = places[node], around or origin(node).compiler
        if not streamed.isdisjoint(node.all_input_nodes):
            # A streamed weight, and any view or cast of it, is loaded by each op that reads it.
            streamed.update([node] if alias_of(node) is not None or op_name(node) == "to" else [])
        elif node.target is operator.getitem:
            marked[node] = replace(place, compiled=marked[node.all_input_nodes[0]].compiled)
        elif compiler is not None and _can_compile(node, place):
            marked[node] = replace(place, compiled=CompiledPart(compiler, _layer(node)))
    return marked


def compiled(stage: StageGraph, compiler: Compiler, location: torch.device) -> Callable[..., Any]:
    """A function like ``stage.graph``, which equal graphs share."""
    graph = name_ops(stage.graph.graph)
    number = {node: index for index, node in enumerate(graph.nodes)}
    calls = (repr(map_arg((node.args, node.kwargs), lambda each: {str(number[each]): None})) for node in graph.nodes)
    targets = (node.target for node in graph.nodes if node.op == "call_function")
    inputs = ((each.shape, each.dtype, each.requires_grad) for each in map(info, stage.inputs))
    key = compiler, location, tuple(calls), tuple(targets), tuple(inputs)
    return _COMPILED.get(key) or _COMPILED.setdefault(key, compiler.compiled(GraphModule({}, graph).forward))


def _can_compile(node: Node, place: Place) -> bool:
    """Only ATen's ops are sure to have a form for the compiler."""
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_aten and place.device.backend.runs_python


def _layer(node: Node) -> Call | None:
    """The outermost call of a module that is an item of a list, and has layers of its own."""
    listed = (call for call in origin(node).calls if call.path.rpartition(".")[2].isdigit())
    return next((call for call in listed if any(True for _ in call.module.children())), None)
