"""A compiled model's graph as a module of its own, for users to read and to run."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.packing import Packing
from fxsplit.capture.program import Program
from fxsplit.capture.program_cache import Entry
from fxsplit.capture.sizes import read_sizes
from fxsplit.errors import FxsplitError
from fxsplit.frontend.cache_results import with_lazy_cache
from fxsplit.frontend.executable import Executable
from fxsplit.lower.bindings import name_ops
from fxsplit.lower.outer_graph import lower
from fxsplit.passes.batching import Batching
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.streaming.loader import Loader, Streamed
from fxsplit.runtime.transfers import transfer


def standalone(executable: Executable, entry: Entry, forward: Callable[..., Any]) -> GraphModule:
    """The graph, unpipelined, with the signature of ``forward``. It refuses arguments that it was not traced for."""
    program, signature = executable.program, inspect.signature(forward)
    packing, leaves, *_ = entry.signature
    assert isinstance(packing, Packing)
    if packing.kinds:
        raise FxsplitError(
            "The model's latest call was given a KV cache, which a GraphModule cannot keep up to date. "
            "Call the model without one, and then graph_module again."
        )
    traced_args, traced_kwargs = packing.build(
        [*leaves[: packing.own_leaves], *[torch.empty(0, 0)] * len(packing.counters)]
    )

    def bind_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        named = dict(zip(signature.parameters, args, strict=False)) | kwargs
        if len(args) != len(traced_args) and len(named) == len(args) + len(kwargs):
            args = tuple(named.pop(name) for name in list(signature.parameters)[: len(traced_args)] if name in named)
            kwargs = named
        ordered = {name: kwargs[name] for name in (*traced_kwargs, *kwargs) if name in kwargs}
        inputs = Inputs.of(args, ordered, with_counters=True)
        if inputs.signature()[:2] != entry.signature[:2] or not _fits(entry, inputs):
            raise FxsplitError(
                f"This graph was traced for other arguments, with shapes {list(map(list, entry.shapes))}. "
                "Call the model with the new ones, and then graph_module again."
            )
        tensors = [transfer(*pair) for pair in zip(inputs.tensors, executable.target.input_devices, strict=True)]
        return [Batch(read_sizes(program.symbols, *tensors)), *tensors]

    def build_result(leaves: tuple[Any, ...]) -> Any:
        return with_lazy_cache(program.results, leaves, _refuse_cache)

    lowered = lower(executable.placed, executable.target.uncompiled(), Batching())
    return _with_ends(lowered, program, executable.streamed, bind_inputs, build_result)


def _with_ends(
    lowered: GraphModule, program: Program, streamed: Streamed, bind: Callable[..., Any], build: Callable[..., Any]
) -> GraphModule:
    """``lowered`` with the user's arguments and result, and with the model's tensors as its attributes."""
    loader = Loader(streamed, dict.fromkeys(streamed.devices.values(), 0), [{}, {}])

    def load(weight: torch.Tensor) -> torch.Tensor:
        return loader.on_device(weight)

    graph = Graph()
    bound = graph.call_function(bind, (graph.placeholder("*args"), graph.placeholder("**kwargs")))
    names = ["batch", *(node.name for node in program.inputs)]
    arguments = [
        graph.create_node("call_function", operator.getitem, (bound, index), name=name)
        for index, name in enumerate(names)
    ]
    attributes: dict[str, Any] = dict(lowered.named_children())
    for node in program.graph.find_nodes(op="get_attr"):
        attributes[f"model.{node.target}"] = program.tensors[str(node.target)]
        arguments.append(graph.create_node("get_attr", f"model.{node.target}", name=node.name))
        if program.tensors[str(node.target)] in streamed.devices:
            arguments[-1] = graph.call_function(load, (arguments[-1],))
    body = name_ops(lowered.graph)
    results = graph.graph_copy(body, dict(zip(body.find_nodes(op="placeholder"), arguments, strict=True)))
    graph.output(graph.call_function(build, (results,)))
    return GraphModule(attributes, graph)


def _refuse_cache() -> NoReturn:
    raise FxsplitError(
        "This graph leaves out the KV cache. Call the model with use_cache=True, and graph_module again."
    )


def _fits(entry: Entry, inputs: Inputs) -> bool:
    return list(map(len, inputs.shapes)) == list(map(len, entry.shapes)) and entry.fits(inputs.shapes)
