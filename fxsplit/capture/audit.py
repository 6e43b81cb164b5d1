"""Watches the model's Python while it is traced, for anything that its graph would not repeat."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from fxsplit import torch_private as private
from fxsplit.capture.libraries import is_framework, is_standard, is_trusted, model_line, package
from fxsplit.capture.program import Call, Doubt, Origin
from fxsplit.capture.state import UnwatchableError, Watch

#: Built-in functions that answer differently from call to call, by their module or their name.
_IMPURE = {
    **dict.fromkeys(["_random", "urandom"], "draws Python random numbers"),
    **dict.fromkeys(["time", "now", "today"], "reads the clock"),
    **dict.fromkeys(["manual_seed", "seed", "set_state"], "seeds a random generator"),
    "is_inference_mode_enabled": "asks for inference mode",
    "print": "prints",
}
#: Those that the trace must not even run.
_IRREVERSIBLE = {"open", "input"}


class DoubtError(BaseException):
    """Ends a trace. The model's own ``except Exception`` must not catch it."""


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection runs other people's callbacks and finalizers, which would be taken for the model's doing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Audit:
    """Collects doubts, and knows which module and line is running.

    A ``thorough`` audit goes on past its doubts, since planning wants the whole model.
    """

    def __init__(self, paths: Mapping[int, str], *, thorough: bool) -> None:
        self.watch = Watch(dict(paths))
        self.doubts: list[Doubt] = []
        self.calls: list[Call] = []
        self._paths = paths
        self._thorough = thorough
        self._stack: tuple[Call, ...] = ()
        self._times_called: Counter[str] = Counter()
        self._lines: dict[str, str] = {}
        self._position = 0
        self._checkpoint: int | None = None
        self._thread = threading.get_ident()
        self._base: FrameType | None = None
        self._listening = False

    def is_mine(self) -> bool:
        """Whether the model is running on this thread, rather than the tracer or somebody else."""
        return self._listening and threading.get_ident() == self._thread

    def doubt(self, what: str, *, fatal: bool = False) -> None:
        self.doubts.append(Doubt(what, self._line(), self._stack))
        if fatal or not self._thorough:
            raise DoubtError

    def origin(self, autocast: torch.dtype | None) -> Origin:
        self._position += 1
        return Origin(self._position - 1, self._stack, self._line(), self._checkpoint, autocast)

    def line_that_set(self, attribute: str) -> str:
        """The line that assigned a module's attribute, or else the last one known to have read it."""
        return self._lines.get(attribute, "")

    def _line(self) -> str:
        return model_line(sys._getframe(), self._base)

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        outer = self._stack
        if path := self._paths.get(id(module)):
            earlier = self._times_called[path]
            self._times_called[path] += 1
            self.calls.append(Call(f"{path}@{earlier}" if earlier else path, module, self._position, self._line()))
            self._stack += (self.calls[-1],)
        try:
            yield
        finally:
            self._stack = outer

    @contextlib.contextmanager
    def listening(self, base: FrameType) -> Iterator[None]:
        """Audit what runs inside. Random generators, the terminal and the log are left as they were."""
        self._base = base
        python_state, numpy_state = random.getstate(), np.random.get_state()
        fake_log = logging.getLogger(private.FakeTensor.__module__)
        with (
            private.patched(nn.Module, "__getattribute__", self._attribute_reader()),
            private.patched(private.CheckpointFunction, "apply", self._reentrant_checkpoint()),
            private.patched(torch.utils.checkpoint, private.CheckpointScope.__name__, self._checkpoint_scope),
            private.patched(fake_log, "disabled", True),
            private.patched(logging.Logger, "callHandlers", self._log_handler()),
            contextlib.redirect_stdout(io.StringIO()),
            _without_garbage_collection(),
        ):
            profiler, self._listening = sys.getprofile(), True
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                # A profiler written in C, such as cProfile, is resumed by its own method.
                sys.setprofile(profiler if callable(profiler) else None)
                getattr(profiler, "enable", lambda: None)()
                self._listening, self._base = False, None
                if not all(map(np.array_equal, numpy_state, np.random.get_state())):
                    self.doubts.append(Doubt("draws NumPy random numbers"))
                random.setstate(python_state)
                np.random.set_state(numpy_state)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the tracer's own code unaudited, which is also several times faster."""
        listening, self._listening = self._listening, False
        if listening:
            sys.setprofile(None)
        try:
            yield
        finally:
            self._listening = listening
            if listening:
                sys.setprofile(self._on_event)

    def watching(self, note: Callable[..., None], *args: Any) -> None:
        """Call a method of the watch, and doubt what it cannot watch."""
        with self.suspended(), private.without_function_modes():
            try:
                note(*args)
            except UnwatchableError as error:
                self.doubt(str(error), fatal=True)
            while self.watch.unwatchable:
                self.doubt(self.watch.unwatchable.pop())

    def _log_handler(self) -> Callable[[logging.Logger, logging.LogRecord], None]:
        """The model's own records are left to the real call. A library's may not be logged a second time."""
        handle = logging.Logger.callHandlers
        return lambda logger, record: None if self.is_mine() and not is_trusted(logger.name) else handle(logger, record)

    def _attribute_reader(self) -> Callable[[nn.Module, str], Any]:
        known: set[tuple[int, str]] = set()

        def read(module: nn.Module, name: str) -> Any:
            if (id(module), name) not in known and self.is_mine():
                self._on_read(module, name, sys._getframe(1), known)
            return object.__getattribute__(module, name)

        return read

    def _on_read(self, module: nn.Module, name: str, reader: FrameType, known: set[tuple[int, str]]) -> None:
        members = object.__getattribute__(module, "__dict__")
        reads_everything = name == "__dict__" and not is_trusted(reader.f_globals.get("__name__"))
        for each in members.copy() if reads_everything else (name,):
            self.watching(self.watch.attribute, module, members, each)
        if name != "__dict__":
            known.add((id(module), name))
            self._lines[name] = self._line()
        elif reader.f_code is nn.Module.__setattr__.__code__:
            self._lines[reader.f_locals["name"]] = self._line()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        home = "_random" if isinstance(owner, random.Random) else getattr(function, "__module__", None)
        what = _IMPURE.get(home or "") or _IMPURE.get(name)
        if (what or name in _IRREVERSIBLE) and self._is_models_doing(frame, name):
            self.doubt(what or f"calls {name}()", fatal=what is None)

    def _is_models_doing(self, frame: FrameType | None, name: str) -> bool:
        """Imports, warnings, and libraries' logs also read files and clocks, but only once."""
        callers = []
        while frame is not None and frame is not self._base:
            callers.append(frame.f_globals.get("__name__"))
            frame = frame.f_back
        if any(package(module) in ("importlib", "_frozen_importlib", "warnings") for module in callers):
            return False
        responsible = next((module for module in callers if not is_standard(module) and module != "torch.random"), None)
        if responsible is None or is_framework(responsible):
            return False
        return not is_trusted(responsible) or name in ("random", "getrandbits")

    @contextlib.contextmanager
    def _checkpointed(self) -> Iterator[None]:
        outer = self._checkpoint
        self._checkpoint = self._position if outer is None else outer
        try:
            yield
        finally:
            self._checkpoint = outer

    def _checkpoint_scope(self, frame: Any) -> contextlib.AbstractContextManager[Any]:
        return self._checkpointed() if self.is_mine() else private.CheckpointScope(frame)

    def _reentrant_checkpoint(self) -> Callable[..., Any]:
        original = private.CheckpointFunction.apply

        def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
            if not self.is_mine():
                return original(function, preserve_rng_state, *args)
            # Unless an argument needs a gradient, this kind of checkpoint gives none to the weights inside.
            differentiable = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
            with self._checkpointed() if differentiable and torch.is_grad_enabled() else torch.no_grad():
                return function(*args)

        return apply
