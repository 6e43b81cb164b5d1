"""Runs a model's own Python once on fake tensors, and returns its graph with the guards that keep it true."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxsplit import integrations
from fxsplit import torch_private as private
from fxsplit.capture.audit import Audit, DoubtError
from fxsplit.capture.guards import VALUES
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.libraries import defined_in, is_framework, is_trusted
from fxsplit.capture.mutation import functionalize
from fxsplit.capture.program import Doubt, Program, descendants, info
from fxsplit.capture.recorder import Recorder
from fxsplit.capture.sizes import InputSizes, Shapes, formula_of
from fxsplit.capture.state import Watch
from fxsplit.trees import Structure, flatten, reachable_tensors

# Tracing patches nn.Module for the whole process, so traces take turns.
_LOCK = threading.RLock()
_LOCAL = threading.local()
_ARGUMENT = "the argument"
_MEMOIZER: Any = type(functools.cache(id))


def is_tracing() -> bool:
    return getattr(_LOCAL, "tracing", False)


@dataclass(frozen=True)
class Capture:
    """A program, and the means to tell whether it still stands for the model.

    ``wrote`` is set if the call changed Python state, which may have been a flag or a cache that is set once.
    If only plain values were written, ``redo`` writes them, and the graph is true for one call.
    """

    program: Program
    watch: Watch
    fits: Callable[[Shapes], bool]
    wrote: bool
    redo: Callable[[], None] | None


def capture(
    model: nn.Module,
    function: Callable[..., Any],
    inputs: Inputs,
    device: torch.device,
    *,
    earlier: Sequence[Shapes] = (),
    thorough: bool = False,
) -> Capture:
    """Trace ``function``, which runs ``model`` or a part of it, as if everything were on ``device``.

    Sizes that differ from ``earlier`` shapes become symbolic. A ``thorough`` trace goes on past doubts.
    """
    sizes = InputSizes(inputs.shapes, earlier)
    audit = Audit({id(module): path for path, module in model.named_modules()}, thorough=thorough)
    with _isolated(device), private.FakeTensorMode(allow_non_fake_inputs=True, shape_env=sizes.shape_env):
        tracer = _Tracer(Recorder(device, {id(tensor): name for name, tensor in named_tensors(model)}, audit), audit)
        tracer.run(function, inputs, sizes)
    written = audit.watch.undo_writes()
    redo = audit.watch.redo() if written else None
    if memoized := _forget_memoized_fakes():
        written, redo = written | {name: [] for name in memoized}, None
    return Capture(tracer.program(sizes, written), audit.watch, sizes.guard(), bool(written), redo)


def _forget_memoized_fakes() -> list[str]:
    """Empty each ``functools.cache`` in which the trace left a fake tensor, and name them."""
    names = []
    for each in gc.get_referrers(_MEMOIZER):
        if type(each) is _MEMOIZER and not is_framework(getattr(each, "__module__", None)):
            held = [leaf for value in gc.get_referents(each) for leaf in flatten(value)[0]]
            if any(type(leaf) is private.FakeTensor for leaf in held):
                each.cache_clear()
                names.append(f"the cache of {each.__name__}")
    return names


def named_tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Keep the trace from touching random state, autocast's cache, warnings or the caller's autograd hooks."""
    grad_enabled, cache_enabled = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    accelerators = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    with (
        _LOCK,
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        torch.random.fork_rng([device] if accelerators else [], device_type=device.type),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.set_autocast_cache_enabled(False)
        _LOCAL.tracing = True
        try:
            yield
        finally:
            _LOCAL.tracing = False
            torch.set_autocast_cache_enabled(cache_enabled)


class _Tracer:
    def __init__(self, recorder: Recorder, audit: Audit) -> None:
        self._recorder, self._audit = recorder, audit
        self._results: list[Any] = []
        self._structure = Structure()
        self._kept: list[Any] = []
        self._error: Exception | None = None
        self._rejected = False
        self._training = False

    def run(self, function: Callable[..., Any], inputs: Inputs, sizes: InputSizes) -> None:
        audit, recorder = self._audit, self._recorder
        fakes = [recorder.add_input(*each) for each in zip(inputs.names(), inputs.tensors, sizes.traced, strict=True)]
        args, kwargs = inputs.replace_tensors(fakes)
        try:
            with (
                audit.listening(sys._getframe()),
                private.patched(nn.Module, private.CALL, self._module_caller()),
                integrations.tracing(recorder.find),
            ):
                self._check_arguments(args, kwargs)
                audit.watching(audit.watch.value, function, "the model")
                for name, arg in [*enumerate(args), *kwargs.items()]:
                    audit.watching(audit.watch.value, arg, f"{_ARGUMENT} {name}")
                with recorder.recording():
                    result = function(*args, **kwargs)
                with audit.suspended():
                    self._take(result, fakes)
        except DoubtError:
            self._error = RuntimeError(str(audit.doubts[-1]))
        except Exception as error:
            self._fail(error)
        # An error's traceback would keep the caller's frames, and so its tensors, alive.
        if self._error is not None:
            traceback.clear_frames(self._error.__traceback__)
            self._error.__traceback__ = None
        self._training = torch.is_grad_enabled() and any(
            info(node).requires_grad for node in recorder.graph.nodes if "tensor" in node.meta
        )

    def _take(self, result: Any, fakes: list[torch.Tensor]) -> None:
        leaves, self._structure = flatten(result)
        for leaf in (*leaves, *fakes):
            if isinstance(leaf, torch.Tensor):
                self._recorder.result_node(leaf)
            elif not isinstance(leaf, (*VALUES, torch.SymInt, torch.SymFloat)):
                self._kept.append(leaf)
                self._audit.doubt(f"returns an object of type {type(leaf).__name__}")
        self._results = [
            self._recorder.result_node(leaf) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in leaves
            if not any(leaf is kept for kept in self._kept)
        ]

    def _fail(self, error: Exception) -> None:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        in_model = [(frame, line) for frame, line in frames if not is_framework(frame.f_globals.get("__name__"))]
        source = f"{in_model[-1][0].f_code.co_filename}:{in_model[-1][1]}" if in_model else ""
        bad_call = isinstance(error, TypeError) and not in_model
        self._rejected = not self._audit.doubts and (error is self._recorder.failed_op or bad_call)
        summary = str(error).strip().partition("\n")[0][:200]
        self._audit.doubts.append(Doubt(f"raises {type(error).__name__} when traced: {summary}", source))
        self._error = error

    def _check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._audit.suspended(), private.without_function_modes():
            if kind := Inputs.of(args, kwargs).opaque:
                self._audit.doubt(f"takes an object of type {kind}")

    def _module_caller(self) -> Callable[..., Any]:
        call, audit = getattr(nn.Module, private.CALL), self._audit

        def traced_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not audit.is_mine():
                return call(module, *args, **kwargs)
            with audit.calling(module):
                args, kwargs = integrations.prepare_call(module, args, kwargs)
                if isinstance(module, torch.jit.ScriptModule):
                    audit.doubt("calls a TorchScript module")
                hooks = private.hooks_of(module)
                if unknown := [hook for hook in hooks if not _is_pure(hook)]:
                    # The user's hooks must fire on real data only, and once.
                    audit.doubt(f"has a hook, {getattr(unknown[0], '__name__', type(unknown[0]).__name__)}")
                    return module.forward(*args, **kwargs)
                if not hooks and (layer := integrations.opaque_layer(module)) is not None:
                    return self._recorder.add_call(layer, layer.stand_in, *args, *kwargs.values(), *layer.tensors())
                return call(module, *args, **kwargs)

        return traced_call

    def program(self, sizes: InputSizes, written: dict[str, Any]) -> Program:
        graph, audit = self._recorder.graph, self._audit
        graph.output(tuple(self._results))
        _resolve_sizes(graph)
        from_inputs = descendants(graph, graph.find_nodes(op="placeholder"))
        stored = [
            node for node in map(self._recorder.find, reachable_tensors([written, self._kept])) if node in from_inputs
        ]
        doubts = [
            *audit.doubts,
            *(self._write_doubt(name, passing=not (stored or name.startswith(_ARGUMENT))) for name in written),
        ]
        doubts += functionalize(graph, self._recorder.tensors, prune=all(doubt.passing for doubt in doubts))
        return Program(
            graph=graph,
            tensors={
                str(node.target): self._recorder.tensors[str(node.target)] for node in graph.find_nodes(op="get_attr")
            },
            constants=frozenset(self._recorder.constants),
            symbols=sizes.symbols,
            results=self._structure,
            calls=tuple(audit.calls),
            device_type=self._recorder.device.type,
            training=self._training,
            cache_bytes={node: info(node).size_bytes for node in stored if node.op == "call_function"},
            doubts=tuple(doubts),
            error=self._error,
            rejected=self._rejected,
        )

    def _write_doubt(self, name: str, *, passing: bool) -> Doubt:
        calls = tuple(call for call in self._audit.calls if name.startswith(f"{call.path}."))
        return Doubt(f"writes {name}", self._audit.line_that_set(name.rpartition(".")[2]), calls, passing)


def _is_pure(hook: Callable[..., Any]) -> bool:
    """Libraries' forward hooks are traced like any code. Torch's own wrap the user's, as profilers do."""
    home = defined_in(hook)
    return is_trusted(home) and (not is_framework(home) or str(home).startswith("torch.nn.utils"))


def _resolve_sizes(graph: Graph) -> None:
    """Turn SymInts into formulas, now that the trace has learnt which of them are equal."""
    node: Node
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate(node.args, formula_of), map_aggregate(node.kwargs, formula_of)
        if "tensor" in node.meta:
            node.meta["tensor"] = replace(info(node), shape=tuple(map(formula_of, info(node).shape)))
        if "tensors" in node.meta:
            parts = node.meta["tensors"]
            node.meta["tensors"] = tuple(replace(each, shape=tuple(map(formula_of, each.shape))) for each in parts)
