"""Collects a trace's fallback reasons: the ways in which its graph might not do what the model's Python does."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import Compiler
from fxsplit.capture.audit.owners import Owner, callers, frame_owner, model_frame
from fxsplit.capture.audit.provenance import Call, FallbackReason, Origin

Callback = Callable[[FrameType, str, Any], Any]


class TraceAborted(BaseException):
    """Ends a trace. The model's own ``except Exception`` must not catch it."""


class Audit:
    """Knows which module and line is running, and whether it is the model or the tracer that runs.

    A ``thorough`` audit goes on past fallback reasons, since planning wants the whole model.
    """

    def __init__(self, paths: Mapping[int, str], *, thorough: bool) -> None:
        self.fallback_reasons: list[FallbackReason] = []
        self.calls: list[Call] = []
        #: The tracer's frame, above which all frames are the call's.
        self.base: FrameType | None = None
        self.has_ended = False
        #: Whether it has ended the trace, where a thorough audit would have gone on.
        self.has_given_up = False
        #: Whether code that may tell a symbolic size from an int has got hold of one.
        self.has_seen_symbols = False
        self._paths = paths
        self._thorough = thorough
        self.stack: tuple[Call, ...] = ()
        self._times_called: Counter[str] = Counter()
        self._position = 0
        self._checkpoint: int | None = None
        self._compiled: tuple[FrameType, Compiler] | None = None
        self._thread = threading.get_ident()
        self._callbacks: tuple[Callback, Callback] | None = None
        self.is_listening = False

    def fall_back(self, what: str, *, fatal: bool = False, is_transient: bool = False) -> None:
        """Note a fallback reason. A ``fatal`` one ends even a thorough trace, before the model can do harm."""
        if not self.has_ended:
            self.fallback_reasons.append(FallbackReason(what, self.line(), self.stack, is_transient))
        if fatal or self.has_ended or not self._thorough:
            self.has_given_up |= not (fatal or self.has_ended)
            self.has_ended = True
            raise TraceAborted

    # ---- who is running --------------------------------------------------------------------------

    def is_tracing_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def is_mine(self) -> bool:
        """Whether the model is running on this thread, rather than the tracer or somebody else."""
        return self.is_listening and threading.get_ident() == self._thread

    def is_users_doing(self) -> bool:
        """Whether the innermost code of the model is the user's, rather than a trusted library's."""
        frame = model_frame(sys._getframe(), self.base)
        return frame is not None and frame_owner(frame) is Owner.USER

    def line(self) -> str:
        frame = model_frame(sys._getframe(), self.base)
        return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""

    def origin(self, autocast: Any) -> Origin:
        self._position += 1
        return Origin(self._position - 1, self.stack, self.line(), self._checkpoint, autocast, self._compiler())

    def note_compiled(self, frame: FrameType, compiler: Compiler | None) -> None:
        """Unsplit, what ``frame`` calls would run under ``torch.compile``."""
        if compiler is not None and self._compiler() is None:
            self._compiled = frame, compiler

    def bypasses_compiler(self, frame: FrameType, compiler: Compiler | None) -> bool:
        """Have the model's compiled functions run their own Python, so that they are traced like any other."""
        if is_mine := self.is_mine():
            self.note_compiled(frame, compiler)
        return is_mine

    def _compiler(self) -> Compiler | None:
        if self._compiled and self._compiled[0] not in callers(sys._getframe(), self.base):
            self._compiled = None
        return self._compiled[1] if self._compiled else None

    def begin_call(self, module: nn.Module) -> None:
        """``stack`` gets this call on top. The caller puts the old one back when the call ends."""
        if path := self._paths.get(id(module)):
            earlier = self._times_called[path]
            self._times_called[path] += 1
            self.calls.append(
                Call(f"{path}@{earlier}" if earlier else path, weakref.ref(module), self._position, self.line())
            )
            self.stack += (self.calls[-1],)

    @contextlib.contextmanager
    def checkpointed(self) -> Iterator[None]:
        outer = self._checkpoint
        self._checkpoint = self._position if outer is None else outer
        try:
            yield
        finally:
            self._checkpoint = outer

    # ---- listening to the interpreter ------------------------------------------------------------

    @contextlib.contextmanager
    def listening(self, base: FrameType, on_frame: Callback, on_native: Callback) -> Iterator[None]:
        """Have this thread's interpreter report to the callbacks. A debugger or a profiler resumes afterwards."""
        tracer, profiler = sys.gettrace(), sys.getprofile()
        self.base, self._callbacks = base, (on_frame, on_native)
        self._listen(True)
        try:
            yield
        finally:
            self._listen(False)
            self.base = self._callbacks = self._compiled = None
            sys.settrace(tracer)
            # A profiler written in C, such as cProfile, is resumed by its own method.
            sys.setprofile(profiler if callable(profiler) else None)
            getattr(profiler, "enable", lambda: None)()

    def unaudited(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the tracer's own ``function`` with the interpreter's reports off, which is several times faster."""
        if not self.is_listening:
            return function(*args)
        assert self._callbacks is not None
        # Not by way of `_listen`: each frame that begins while they are on costs a report.
        sys.setprofile(None)
        sys.settrace(None)
        self.is_listening = False
        try:
            return function(*args)
        finally:
            self.is_listening = True
            sys.settrace(self._callbacks[0])
            sys.setprofile(self._callbacks[1])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For use inside a callback: the interpreter goes on reporting, and is ignored."""
        listening, self.is_listening = self.is_listening, False
        try:
            yield
        finally:
            self.is_listening = listening

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the tracer's ``function`` from the midst of the model's code, where no mode and no audit sees it."""
        listening, self.is_listening = self.is_listening, False
        try:
            with private.without_function_modes():
                return function(*args)
        finally:
            self.is_listening = listening

    def _listen(self, listening: bool) -> None:
        on_frame, on_native = self._callbacks if listening and self._callbacks else (None, None)
        self.is_listening = listening
        sys.setprofile(on_native)
        sys.settrace(on_frame)
