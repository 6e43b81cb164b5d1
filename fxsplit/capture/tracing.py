"""Runs a model's own Python once on fake tensors, and returns its graph with the guards that keep it true."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxsplit import integrations
from fxsplit._compat import dynamo
from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.auditor import Audit, TraceAborted
from fxsplit.capture.audit.frames import Listener
from fxsplit.capture.audit.guards import Guard, same
from fxsplit.capture.audit.owners import defined_in, is_framework, is_trusted
from fxsplit.capture.audit.patches import Patches
from fxsplit.capture.audit.places import Write
from fxsplit.capture.audit.provenance import FallbackReason
from fxsplit.capture.audit.writes import fakes_in, is_constant, is_repeatable
from fxsplit.capture.effects import Effects
from fxsplit.capture.guesses import Guesser
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.kv_caches import optimize_caches, return_written_inputs
from fxsplit.capture.mutation import functionalize
from fxsplit.capture.packing import Packing, unpack
from fxsplit.capture.program import Program, TensorInfo, descendants, info, map_values
from fxsplit.capture.recorder import Recorder
from fxsplit.capture.sizes import InputSizes, Shapes, formula_of
from fxsplit.capture.stores import Stores
from fxsplit.interrupts import signals_deferred, with_patches, without_collections
from fxsplit.progress import phase

#: Tracing patches ``nn.Module`` for the whole process, so traces take turns. No guard holds in the meantime.
TRACE_LOCK = threading.RLock()
_TRACING = contextvars.ContextVar("tracing", default=False)
_ARGUMENT = "the argument"


def is_tracing() -> bool:
    """Whether this thread is in a trace."""
    return _TRACING.get()


@dataclass(frozen=True)
class Capture:
    """A program, and the checks of whether it still does what the model would.

    Attributes:
        guard: Whether the Python state that the call can see is as it was.
        lasting_guard: The same, leaving out the state that the call itself changes.
        tensors: The tensors in that state. Their metadata is guarded once they are on their devices.
        earlier: The shapes that made some sizes symbolic.
        fits: Whether inputs of other shapes would take the same path.
        effects: The call's effects outside the graph, if it has any.
        change: Set if the call changes state that it also reads: a counter, or else a flag or cache that is set once.
        has_seen_symbols: Whether the model may have told a symbolic size from an int, and so have done otherwise.
        is_thorough: Whether the trace went as far as a thorough one would.
    """

    program: Program
    guard: Guard
    lasting_guard: Guard
    tensors: Sequence[torch.Tensor]
    earlier: Sequence[Shapes]
    fits: Callable[[Shapes], bool]
    effects: Effects | None
    change: FallbackReason | None
    cost_s: float
    has_seen_symbols: bool
    is_thorough: bool


def capture(
    model: nn.Module,
    function: Callable[..., Any],
    inputs: Inputs,
    device: torch.device,
    *,
    earlier: Sequence[Shapes] = (),
    thorough: bool = False,
    guesser: Guesser | None = None,
) -> Capture:
    """Trace ``function``, which runs ``model`` or a part of it, as if everything were on ``device``.

    Sizes that differ from ``earlier`` shapes become symbolic. A ``thorough`` trace goes on past fallback reasons.
    """
    private.GRAPHS.check()

    def trace(deliver_signals: Callable[..., None]) -> _Tracer:
        sizes = InputSizes(inputs.shapes, earlier)
        tracer = _Tracer(model, device, sizes, deliver_signals, guesser or Guesser(), thorough=thorough)
        tracer.run(function, inputs)
        return tracer

    def settled(deliver_signals: Callable[..., None]) -> Capture:
        began_s, tracer = time.perf_counter(), trace(deliver_signals)
        # The call makes its own writes again in a second trace. Any other was another thread's, and is restored.
        if uncertain := tracer.journal.uncertain:
            tracer = trace(deliver_signals)
        captured, own = tracer.results(inputs, earlier, began_s), {write.label for write in tracer.journal.undone}
        for write in uncertain:
            if write.label not in own:
                write.store(write.after)
        return captured

    with TRACE_LOCK, phase(f"tracing {type(model).__name__}"), signals_deferred() as deliver:
        # A collection also runs other people's callbacks and finalizers, which would be taken for the model's doing.
        return without_collections(lambda: settled(deliver))


def capture_costliest(
    model: nn.Module, function: Callable[..., Any], inputs: Inputs, earlier: Sequence[Shapes], *, device: torch.device
) -> Capture:
    """A thorough trace, for planning. If a guessed condition has led past layers, its other branch is tried too."""
    first = capture(model, function, inputs, device, earlier=earlier, thorough=True, guesser=(guesser := Guesser()))
    reached = set(first.program.tensors.values())
    modules = {each.source: each.calls[-1].module if each.calls else model for each in guesser.conditions}
    skipping = {line for line, module in modules.items() if not reached.issuperset(module.parameters())}
    if not skipping or first.program.error:
        return first
    second = capture(model, function, inputs, device, earlier=earlier, thorough=True, guesser=Guesser(skipping))
    return second if not second.program.error and len(second.program.tensors) > len(reached) else first


def named_tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


class _Tracer:
    """One trace."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        sizes: InputSizes,
        deliver_signals: Callable[..., None],
        guesser: Guesser,
        *,
        thorough: bool,
    ) -> None:
        paths = {id(module): path for path, module in model.named_modules()}
        self._names = {id(tensor): name for name, tensor in named_tensors(model)}
        self._model, self._device, self._sizes, self._guesser = model, device, sizes, guesser
        self._audit = Audit(paths, thorough=thorough)
        self._callers_dispatch = private.remember_dispatch_keys()
        self._listener = Listener(self._audit, paths, self._outside, deliver_signals, is_symbolic=bool(sizes.symbols))
        self.watch, self.journal = self._listener.watch, self._listener.journal
        self._patches = Patches(self._audit, self.watch)
        self._results: list[Any] = []
        self._packing = Packing()
        self._caches: list[Any] = []
        self._carried_in: list[Node] = []
        self._carried_out: list[Any] = []
        self._returned_objects: list[Any] = []
        self._error: Exception | None = None
        self._rejected = False

    def run(self, function: Callable[..., Any], inputs: Inputs) -> None:
        def patched() -> None:
            fake_mode = private.fake_mode_for(self._sizes.shape_env)
            with self._isolated(), fake_mode:
                self._recorder = Recorder(self._device, self._names, self._audit, self._listener, self._guesser)
                self._stores = Stores((), self.watch, self._recorder)
                try:
                    dynamo.bypassing(self._audit.bypasses_compiler, lambda: self._call(function, inputs))
                finally:
                    with self._outside():
                        self.journal.undo()

        of_libraries = integrations.tracing_patches(lambda positions: self._recorder.counts_up(positions))
        with_patches([*self._patches.all(), *of_libraries, (nn.Module, private.CALL, self._module_caller())], patched)
        for name in self._listener.settings_that_differ():
            self._audit.fallback_reasons.append(FallbackReason(f"asks {name}(), which a trace answers otherwise"))

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keep the trace from changing this thread's grad mode and autocast, and from the caller's autograd hooks."""
        grad_enabled, cache_enabled = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            stack.enter_context(private.autocast_restored())
            stack.callback(torch.set_autocast_cache_enabled, cache_enabled)
            torch.set_autocast_cache_enabled(False)
            stack.callback(_TRACING.reset, _TRACING.set(True))
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
                yield

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        """For code that interrupts the model's and is no part of it: an import, or a signal's handler."""
        with self._audit.paused(), private.without_any_mode(), self._callers_dispatch():
            yield

    def _call(self, function: Callable[..., Any], inputs: Inputs) -> None:
        audit, recorder, listener = self._audit, self._recorder, self._listener
        named = zip(inputs.names(), inputs.tensors, self._sizes.traced, strict=True)
        fakes = [recorder.add_input(*each) for each in named]
        (args, kwargs), self._caches = inputs.replace_tensors_and_caches(fakes)
        self._carried_in = list(map(recorder.node_of, fakes[len(inputs.own_tensors) :]))
        context, attributes = _thread_context(), {id(fake): private.attributes_of(fake) for fake in fakes}
        try:
            with recorder.recording(), audit.listening(sys._getframe(), listener.on_frame, listener.on_native):
                audit.aside(self._watch_arguments, function, inputs, args, kwargs)
                result = function(*args, **kwargs)
            if _thread_context() != context:
                audit.fall_back("leaves gradients or autocast turned on or off")
            if recorder.has_raised:
                audit.fall_back("catches an error that an op raises when traced")
            self._take_result(result, fakes, attributes)
        except TraceAborted:
            self._error = RuntimeError(str(audit.fallback_reasons[-1]))
        except Exception as error:
            self._fail(error)
        # An error's traceback would keep the caller's frames, and so its tensors, alive.
        if self._error is not None:
            traceback.clear_frames(self._error.__traceback__)
            self._error.__traceback__ = None

    def _watch_arguments(self, function: Any, inputs: Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if inputs.opaque:
            self._audit.fall_back(f"takes an object of type {inputs.opaque}")
        self.watch.value(function, "the model")
        for cache in self._caches:
            self.watch.disregard(cache)
        for held in (*inputs.leaves[inputs.packing.own_leaves :], *(kind for _, kind in inputs.packing.classes)):
            self.watch.value(None if isinstance(held, torch.Tensor) else held, f"{_ARGUMENT}'s cache")
        for name, arg in [*enumerate(args), *kwargs.items()]:
            self.watch.value(arg, f"{_ARGUMENT} {name}")

    def _take_result(self, result: Any, fakes: list[torch.Tensor], attributes: dict[int, dict[str, Any]]) -> None:
        writes = [each for each in self.journal.close() if not each.label.startswith(_ARGUMENT)]
        self._stores = Stores(writes, self.watch, self._recorder)
        stored = self._stores.writes
        leaves, packing, _ = unpack((result, [each.after for each in stored]) if stored else result, self._caches)
        self._packing = replace(packing, stores=tuple(each.store for each in stored))
        self._carried_out = leaves[self._packing.own_leaves :]
        for leaf in (*leaves, *fakes):
            if isinstance(leaf, torch.Tensor):
                self._recorder.result_node(leaf)
                if isinstance(leaf, private.FakeTensor) and not same(
                    *(tuple(each.items()) for each in (private.attributes_of(leaf), attributes.get(id(leaf), {})))
                ):
                    self._audit.fall_back("sets an attribute of an input or of a result")
            elif not (is_constant(leaf, self.watch) or isinstance(leaf, torch.SymInt | torch.SymFloat)):
                self._returned_objects.append(leaf)
                self._audit.has_seen_symbols |= isinstance(leaf, torch.SymBool)
                self._audit.fall_back(f"returns an object of type {type(leaf).__name__}")
        self._results = [
            self._recorder.result_node(leaf) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in leaves
            if not any(leaf is each for each in self._returned_objects)
        ]

    def _fail(self, error: Exception) -> None:
        frames = list(traceback.walk_tb(error.__traceback__))
        in_model = [(frame, line) for frame, line in frames if not is_framework(frame.f_globals.get("__name__"))]
        source = f"{in_model[-1][0].f_code.co_filename}:{in_model[-1][1]}" if in_model else ""
        bad_call = isinstance(error, TypeError) and len(frames) == 1
        self._rejected = not self._audit.fallback_reasons and (error is self._recorder.failed_op or bad_call)
        summary = str(error).strip().partition("\n")[0][:200]
        self._audit.fallback_reasons.append(
            FallbackReason(f"raises {type(error).__name__} when traced: {summary}", source)
        )
        self._error, self._audit.has_seen_symbols = error, True

    def _module_caller(self) -> Callable[..., Any]:
        call, audit = getattr(nn.Module, private.CALL), self._audit

        def traced_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not audit.is_mine():
                return call(module, *args, **kwargs)
            outer = audit.stack
            try:
                hooks, is_opaque = audit.unaudited(audit.aside, self._begin_call, module, sys._getframe())
                if not all(map(_is_pure, hooks)):
                    # The user's hooks must fire on real data only, and once.
                    return module.forward(*args, **kwargs)
                # What makes a layer opaque is read again, so that it is guarded.
                if is_opaque and (layer := integrations.opaque_layer(module)) is not None:
                    return self._recorder.add_call(layer, layer.stand_in, *args, *kwargs.values(), *layer.tensors())
                return integrations.finish_call(module, call(module, *args, **kwargs))
            finally:
                audit.stack = outer

        return traced_call

    def _begin_call(self, module: nn.Module, frame: FrameType) -> tuple[list[Any], bool]:
        """Return the module's hooks, and whether it is an opaque layer."""
        audit, members = self._audit, vars(module)
        audit.begin_call(module)
        audit.note_compiled(frame, dynamo.compiler_of(members.get(private.CALL_OVERRIDE)))
        integrations.drop_repeated_hooks(module)
        self.watch.attribute(module, members, private.CALL_OVERRIDE)
        if isinstance(module, torch.jit.ScriptModule):
            audit.fall_back("calls a TorchScript module")
        hooks = private.hooks_of(module)
        if unknown := [hook for hook in hooks if not _is_pure(hook)]:
            audit.fall_back(f"has a hook, {getattr(unknown[0], '__name__', type(unknown[0]).__name__)}")
        for hook in () if unknown else hooks:
            self.watch.value(hook, "a hook")
        return hooks, not hooks and integrations.opaque_layer(module) is not None

    def results(self, inputs: Inputs, earlier: Sequence[Shapes], began_s: float) -> Capture:
        watch, journal, stores = self.watch, self.journal, self._stores
        # A new object is never the same as the last one, so the guard of a stale trace never holds.
        guard = Guard(readers=[object]) if journal.is_stale else watch.guard(stores.readers, stores.readers.values())
        needs_cache = not self._model.training or inputs.caches or integrations.asks_for_cache(inputs.kwargs)
        program = optimize_caches(self._program(), may_defer=not needs_cache)
        read = [each for each in journal.undone if each.place.is_read]
        changes = [
            *(self._write_reason(each.label, True) for each in read if each.place not in stores.settled),
            *(self._write_reason(label, True) for label in journal.cleared),
            *(reason for reason in self._audit.fallback_reasons if reason.is_transient),
        ]
        lasting_guard = watch.guard({write.place for write in journal.undone}) if changes else guard
        effects, writes, warnings = None, self._other_writes(), self._patches.warnings
        if not program.fallback_reasons and (writes or warnings):
            early = [each for each in journal.early_writes if is_repeatable(each, watch)]
            effects = Effects(writes, early, journal.fallible_ops, warnings, program.symbols)
        fits, change, cost_s = self._sizes.guard(), next(iter(changes), None), time.perf_counter() - began_s
        tensors = [each for each in watch.tensors if id(each) not in stores.overwritten]
        seen, is_thorough = bool(program.symbols) and self._audit.has_seen_symbols, not self._audit.has_given_up
        return Capture(
            program, guard, lasting_guard, tensors, earlier, fits, effects, change, cost_s, seen, is_thorough
        )

    def _other_writes(self) -> list[Write]:
        """Those that are not made from the graph's results."""
        stored = {each.place for each in self._stores.writes}
        return [each for each in self.journal.undone if each.place not in stored]

    def _program(self) -> Program:
        graph, recorder, watch, writes = self._recorder.graph, self._recorder, self.watch, self._other_writes()
        graph.output(tuple(self._results))
        if self._sizes.symbols:
            # Only now has the trace learnt which sizes are equal.
            map_values(graph, formula_of, _with_formulas)
        from_inputs = descendants(graph, graph.find_nodes(op="placeholder"))
        left_behind = fakes_in([*(each.added for each in writes), *self._returned_objects], watch)
        stored = [node for node in map(recorder.find, left_behind) if node in from_inputs]
        cached = [*stored, *(node for node in map(recorder.find, self._carried_out) if node in from_inputs)]
        lost = [each for each in writes if each.label.startswith(_ARGUMENT) or not is_repeatable(each, watch)]
        reasons = [
            *self._audit.fallback_reasons,
            *(self._write_reason(each.label, not (stored or each.label.startswith(_ARGUMENT))) for each in lost),
            *(self._write_reason(label, not stored) for label in self.journal.cleared),
        ]
        training = torch.is_grad_enabled() and any(
            info(node).requires_grad for node in graph.nodes if "tensor" in node.meta
        )
        written = return_written_inputs(graph, self._carried_in, training=training)
        may_prune = all(reason.is_transient for reason in reasons)
        reasons += functionalize(graph, recorder.tensors, self._carried_in, prune=may_prune)
        return Program(
            graph=graph,
            tensors={str(node.target): recorder.tensors[str(node.target)] for node in graph.find_nodes(op="get_attr")},
            constants=frozenset(recorder.constants),
            symbols=self._sizes.symbols,
            results=self._packing,
            calls=tuple(self._audit.calls),
            device_type=self._device.type,
            training=training,
            cache_bytes={node: info(node).size_bytes for node in cached if node.op == "call_function"},
            fallback_reasons=tuple(reasons),
            error=self._error,
            rejected=self._rejected,
            written=written,
        )

    def _write_reason(self, label: str, is_transient: bool) -> FallbackReason:
        calls = tuple(call for call in self._audit.calls if label.startswith(f"{call.path}."))
        return FallbackReason(
            f"writes {label}", self._patches.lines.get(label.rpartition(".")[2], ""), calls, is_transient
        )


def _thread_context() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), private.autocast_state()


def _is_pure(hook: Callable[..., Any]) -> bool:
    """Whether the hook can be traced like any code. Most of torch's own serve a profiler, or call one of the user's."""
    home = defined_in(hook)
    return is_trusted(home) and (not is_framework(home) or str(home).startswith("torch.nn.utils"))


def _with_formulas(tensor: TensorInfo) -> TensorInfo:
    shape, strides = (tuple(map(formula_of, sizes)) for sizes in (tensor.shape, tensor.stride_formulas))
    return replace(tensor, shape=shape, stride_formulas=strides)
