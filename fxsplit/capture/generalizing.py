"""Chooses which sizes a trace leaves symbolic, and falls back to fixed ones if the model can tell the difference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import nn

from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.comparison import does_the_same
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture

#: Traces a call. The sizes that differ from those in the other shapes become symbolic.
Trace = Callable[[Inputs, Sequence[Shapes]], Capture]
#: From about this many modules on, a user notices a trace.
MANY_MODULES = 100


def most_general(inputs: Inputs, trace: Trace, others: Sequence[Shapes], known: Sequence[Program] = ()) -> Capture:
    """A trace that serves ``others`` too, if that is right. ``known`` are programs of the same call at other sizes."""
    symbolic = trace(inputs, others)
    if not symbolic.has_seen_symbols or any(does_the_same(symbolic.program, each) for each in known):
        return symbolic
    fixed = trace(inputs, ())
    return symbolic if does_the_same(symbolic.program, fixed.program) else fixed


def likely_shapes(model: nn.Module, inputs: Inputs) -> list[Shapes]:
    """Made-up shapes of a later call, if this one shows that its batch size and lengths will change.

    A KV cache and a padding mask show that. Other calls mostly keep their shapes, and fixed sizes are quicker to trace.
    """
    integers = (each for each in inputs.own_tensors if each.dim() == 2 and not each.is_floating_point())
    if (tokens := next(integers, None)) is None or compiler_around() is not None:
        return []
    is_padded = inputs.caches or any("mask" in name for name in inputs.names())
    if not inputs.cached_tensors and not (is_padded and any(True for _ in islice(model.modules(), MANY_MODULES, None))):
        return []
    own, cached = len(inputs.own_tensors), {each.shape[-2] for each in inputs.cached_tensors}

    def later(index: int, tensor: torch.Tensor) -> tuple[int, ...]:
        if tensor.shape[:1] == (0,):
            # A counter of the tokens in the cache. Other counters may be settings, such as a window's size.
            lengths = [1] if tensor.shape[-1] in cached else []
        elif index >= own:
            lengths = [tensor.dim() - 2] if tensor.dim() > 2 else []
        elif tensor.is_floating_point():
            lengths = [1] if tensor.dim() > 1 and tensor.shape[:2] == tokens.shape else []
        else:
            lengths = list(range(tensor.dim()))
        # Batch sizes and lengths grow by different amounts, so that they share no symbol if they happen to be equal.
        return tuple(
            size + (1 if (dim, size) == (0, len(tokens)) else 2 if dim in lengths else 0)
            for dim, size in enumerate(tensor.shape)
        )

    return [tuple(later(*each) for each in enumerate(inputs.tensors))]
