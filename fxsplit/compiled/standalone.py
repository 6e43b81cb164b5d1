"""A compiled model's graph as a module of its own, for users to read and to run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fxsplit.capture.cache import Entry
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.sizes import read_sizes
from fxsplit.compiled.executable import Executable
from fxsplit.errors import FxsplitError
from fxsplit.lower.emit import emit_callable
from fxsplit.runtime.context import Context
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import Structure


def standalone(
    executable: Executable, entry: Entry, forward: Callable[..., Any], prepare: Callable[..., Any]
) -> GraphModule:
    """It refuses arguments that the graph was not traced for. ``prepare`` adjusts them as a call of the model does."""
    program, signature = executable.program, inspect.signature(forward)
    structure, leaves, *_ = entry.signature
    assert isinstance(structure, Structure)
    traced_args, traced_kwargs = structure.build(leaves)

    def bind_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Context, list[torch.Tensor]]:
        args, kwargs = prepare(args, kwargs)
        named = dict(zip(signature.parameters, args, strict=False)) | kwargs
        if len(args) != len(traced_args) and len(named) == len(args) + len(kwargs):
            args = tuple(named.pop(name) for name in list(signature.parameters)[: len(traced_args)] if name in named)
            kwargs = named
        inputs = Inputs.of(args, {name: kwargs[name] for name in (*traced_kwargs, *kwargs) if name in kwargs})
        if inputs.signature()[:2] != entry.signature[:2] or not _fits(entry, inputs):
            raise FxsplitError(
                f"This graph was traced for other arguments, with shapes {list(map(list, entry.shapes))}. "
                "Call the model with the new ones, and then graph_module again."
            )
        tensors = [transfer(*pair) for pair in zip(inputs.tensors, executable.target.input_devices, strict=True)]
        return Context(read_sizes(program.symbols, *tensors)), tensors

    def build_result(leaves: tuple[Any, ...]) -> Any:
        return program.results.build(leaves)

    return emit_callable(program, executable.target, bind_inputs, build_result)


def _fits(entry: Entry, inputs: Inputs) -> bool:
    return list(map(len, inputs.shapes)) == list(map(len, entry.shapes)) and entry.fits(inputs.shapes)
