"""Audits the code that runs in a trace, frame by frame and line by line, whoever called it.

Each line's globals and attributes go to the watch. The user's code may call only such C code as is known to be pure,
and must not be able to tell the trace from a real call. A library's is trusted, except with random numbers and with
torch's settings.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit import bytecode, natives
from fxsplit.capture.audit.auditor import Audit, Callback
from fxsplit.capture.audit.guards import MISSING, SYMBOLIC, VALUES, same
from fxsplit.capture.audit.natives import Effect
from fxsplit.capture.audit.owners import Owner, callers, frame_owner
from fxsplit.capture.audit.watch import Watch
from fxsplit.capture.audit.writes import Journal, fakes_in
from fxsplit.plans.paths import is_within

#: The entry points of the import system. What they run is not the model's doing, and is not audited.
_IMPORTERS = (vars(importlib)["_bootstrap"]._find_and_load, importlib.util.find_spec, importlib.metadata.distribution)
_IMPORTING = [each.__code__ for each in _IMPORTERS]
_SUPPRESS = (contextlib.suppress.__enter__.__code__, contextlib.suppress.__exit__.__code__)
#: What these return for a symbolic size is not what they would for an int.
_SYMBOL_AS_TEXT = {
    id(method.__code__)
    for kind in SYMBOLIC
    for name in ("__repr__", "__str__", "__format__", "__hash__")
    if (method := vars(kind).get(name))
}
_SIZE_GETTERS = frozenset({"shape", "size", "numel", "stride", "get_seq_length"})
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")


class Listener:
    """The interpreter's callbacks.

    Args:
        outside: A context in which none of the trace's modes is on.
        deliver_signals: Runs the signal handlers that are waiting, in such a context.
        is_symbolic: Whether some sizes are symbols.
    """

    def __init__(
        self,
        audit: Audit,
        paths: dict[int, str],
        outside: Callable[[], contextlib.AbstractContextManager[Any]],
        deliver_signals: Callable[..., None],
        *,
        is_symbolic: bool,
    ) -> None:
        self.watch = Watch(paths, audit.fall_back, self._judge)
        self.journal = Journal(self.watch)
        self._audit, self._outside, self._is_symbolic = audit, outside, is_symbolic
        self._deliver_signals = partial(deliver_signals, outside)
        self._lines: dict[int, tuple[CodeType, dict[int | None, bytecode.Line]]] = {}
        self._lines_run: set[tuple[int, int, int]] = set()
        # By the id of code that needs no look when it begins again: its globals, and the callback for its lines.
        self._familiar: dict[int, tuple[dict[str, Any], Callback | None]] = {}
        # The C functions, and the pairs of a class and a method's name, that have no effect.
        self._harmless: set[Any] = set()
        self._has_handlers = False
        self._getters: set[Any] = set()
        self._seen_by_user: dict[Any, Any] = {}
        # The context managers that could now swallow an op's error: generators' frames, and `suppress` objects.
        self._swallowing: set[int] = set()
        # Set while an import or a logger runs, which is not the model's doing.
        self._muted: contextlib.ExitStack | None = None

    def before_op(self, *, may_raise: bool) -> None:
        if self._audit.has_ended:
            self._audit.fall_back("catches BaseException")
        self._deliver_signals()
        frames = callers(sys._getframe(), self._audit.base) if self._has_handlers else ()
        if self._swallowing or any(frame_owner(frame) is Owner.USER and _is_catching(frame) for frame in frames):
            self._audit.fall_back("runs an op inside try or suppress, where it may fail on its values")
        if may_raise:
            self.journal.before_fallible_op()

    def settings_that_differ(self) -> list[str]:
        """After the trace: those of torch's settings that the user's code saw otherwise than a real call would."""
        return [natives.name_of(getter) for getter, seen in self._seen_by_user.items() if not same(getter(), seen)]

    # ---- Python code -----------------------------------------------------------------------------

    def on_frame(self, frame: FrameType, event: str, arg: Any) -> Callback | None:
        if self._muted is not None or not self._audit.is_listening:
            return None
        if (familiar := self._familiar.get(id(frame.f_code))) is not None and familiar[0] is frame.f_globals:
            return familiar[1]
        owner = frame_owner(frame)
        if owner is Owner.PURE_STANDARD and (frame.f_code in _IMPORTING or frame.f_globals["__name__"] == "logging"):
            return self._mute(frame)
        if id(frame.f_code) in _SYMBOL_AS_TEXT:
            self._check_symbol_as_text(frame)
        on_line = self._audit.aside(self._begin, frame, owner)
        if self._is_routine(frame, owner):
            self._familiar[id(frame.f_code)] = frame.f_globals, on_line
        return on_line

    def _is_routine(self, frame: FrameType, owner: Owner) -> bool:
        """Whether the function's beginning matters only the first time, whoever calls it and with what."""
        if owner in (Owner.USER, Owner.STANDARD) or frame.f_code in _SUPPRESS or id(frame.f_code) in _SYMBOL_AS_TEXT:
            return False
        return not self._is_symbolic or owner in (Owner.LIBRARY, Owner.TRACER) or _knows_symbols(frame)

    def _begin(self, frame: FrameType, owner: Owner) -> Callback | None:
        code = frame.f_code
        is_known = self.watch.function(code)
        if owner is Owner.USER:
            return self._begin_users(frame, is_known)
        if self._is_symbolic and owner not in (Owner.LIBRARY, Owner.TRACER) and not _knows_symbols(frame):
            self._check_symbols_passed(frame)
        if code in _SUPPRESS and self._responsible(frame) is Owner.USER:
            (self._swallowing.add if code is _SUPPRESS[0] else self._swallowing.discard)(id(frame.f_locals["self"]))
        elif owner in (Owner.LIBRARY, Owner.FRAMEWORK):
            return self._begin_librarys(frame, owner, is_known)
        elif owner is Owner.STANDARD and self._responsible(frame, through=()) is Owner.USER:
            return self._on_users_event
        return None

    def _begin_users(self, frame: FrameType, is_known: bool) -> Callback:
        code = frame.f_code
        if not is_known:
            self._audit.fall_back(
                f"runs {code.co_qualname}, which it found in a way that cannot be checked", fatal=True
            )
        if code.co_name == "__exit__" and not bytecode.returns_only_nothing(code):
            self._audit.fall_back(f"uses {code.co_qualname}, which may swallow an op's error")
        self._swallowing.discard(id(frame))
        self._has_handlers = self._has_handlers or bool(bytecode.catching_ranges(code))
        return self._on_users_event

    def _begin_librarys(self, frame: FrameType, owner: Owner, is_known: bool) -> Callback:
        code = frame.f_code
        if not is_known:
            # No line has named it. Its file has it, or its class, under the first part of its name.
            self.watch.line(bytecode.Line(globals=frozenset(code.co_qualname.split(".")[:1])), frame, owner)
        if "handle_torch_function" in code.co_names and id(code) not in self._lines:
            # The recorder runs the rest of such a function unaudited.
            for line in self._lines_of(code).values():
                self.watch.line(line, frame, owner)
        settled: set[int] = set()

        def on_line(frame: FrameType, event: str, arg: Any) -> Callback:
            if event == "line" and frame.f_lineno not in settled and self._audit.aside(self._librarys_line, frame):
                settled.add(frame.f_lineno)
            return on_line

        return on_line

    def _librarys_line(self, frame: FrameType) -> bool:
        """Return whether the line needs no look when it runs again."""
        if new := self._new_line(frame):
            self.watch.line(new, frame, frame_owner(frame))
        line = self._line_of(frame)
        tests = line.type_tests if self._is_symbolic and not _knows_symbols(frame) else ()
        for subject in (_value_of(test.subject, frame) for test in tests):
            may_be_size = not _SIZE_GETTERS.isdisjoint(line.attributes | line.globals)
            is_symbol = may_be_size or _has_symbols(frame.f_locals.values()) if subject is MISSING else False
            self._audit.has_seen_symbols |= is_symbol or _has_symbols([subject])
        return not tests and "__setattr__" not in line.attributes

    def _on_users_event(self, frame: FrameType, event: str, arg: Any) -> Callback:
        if event == "line":
            self._audit.aside(self._users_line, frame)
        elif event == "return":
            self._audit.aside(self._users_return, frame, arg)
        return self._on_users_event

    def _new_line(self, frame: FrameType) -> bytecode.Line | None:
        """The frame's line, if it has not run before."""
        key = id(frame.f_code), frame.f_lineno, id(frame.f_globals)
        line = self._line_of(frame)
        if "__setattr__" in line.attributes and frame_owner(frame) is not Owner.FRAMEWORK:
            self._audit.aside(self._watch_modules_whole, frame)
        if key in self._lines_run:
            return None
        self._lines_run.add(key)
        return line

    def _line_of(self, frame: FrameType) -> bytecode.Line:
        return self._lines_of(frame.f_code).get(frame.f_lineno) or bytecode.Line()

    def _lines_of(self, code: CodeType) -> dict[int | None, bytecode.Line]:
        if id(code) not in self._lines:
            self._lines[id(code)] = code, bytecode.lines_of(code)
        return self._lines[id(code)][1]

    def _users_line(self, frame: FrameType) -> None:
        if new := self._new_line(frame):
            self.watch.line(new, frame, Owner.USER)
        line = self._line_of(frame)
        if self._is_symbolic and not self._audit.has_seen_symbols:
            self._audit.has_seen_symbols = bool(line.type_tests) or _has_symbols(frame.f_locals.values())
        if line.loops:
            self._deliver_signals()
        for test in line.type_tests if frame_owner(frame) is Owner.USER else ():
            subject = _value_of(test.subject, frame)
            stand_ins = (*SYMBOLIC, *[private.FakeTensor] * test.is_exact, *[int] * test.is_identity)
            if (test.is_exact or self._is_symbolic) and (subject is MISSING or issubclass(type(subject), stand_ins)):
                self._audit.fall_back(
                    f"asks for the exact type or the identity of {'.'.join(test.subject) or 'a value'}"
                )

    def _users_return(self, frame: FrameType, result: Any) -> None:
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR and _is_catching(frame) and _is_context_manager(frame):
            self._swallowing.add(id(frame))
        if not (memoizers := self.watch.memoizers.get(id(code))):
            return
        if not fakes_in([result], self.watch):
            self.watch.value(result, f"the cache of {code.co_name}")
        elif any(each.cache_info().currsize for each in memoizers):
            # The only way to get a fake tensor out of a cache is to empty it.
            self._audit.fall_back(f"writes the cache of {code.co_name}", fatal=True, is_transient=True)

    def _watch_modules_whole(self, frame: FrameType) -> None:
        """Watch all attributes of the frame's modules, since ``object.__setattr__`` bypasses ``Module.__setattr__``."""
        if frame.f_code.co_name not in _CONSTRUCTORS:
            for module in (each for each in frame.f_locals.values() if issubclass(type(each), nn.Module)):
                self.watch.attribute(module, vars(module), "__dict__")

    def _check_symbol_as_text(self, frame: FrameType) -> None:
        outer = (each for each in callers(frame.f_back, None) if frame_owner(each) is not Owner.PURE_STANDARD)
        if (caller := next(outer, None)) and frame_owner(caller) <= Owner.LIBRARY and not self._line_of(caller).asserts:
            self._on_symbol_seen(caller, "turns a size into text, or uses it as a key")

    def _check_symbols_passed(self, frame: FrameType) -> None:
        """Code that knows nothing of torch, such as ``numpy.isscalar``, may take a symbolic size for no number."""
        if (caller := frame.f_back) and frame_owner(caller) <= Owner.LIBRARY and _has_symbols(frame.f_locals.values()):
            self._on_symbol_seen(caller, f"passes a size to {frame.f_code.co_qualname}")

    def _on_symbol_seen(self, frame: FrameType, how: str) -> None:
        """A library's code gets the benefit of a comparison with a trace of fixed sizes."""
        self._audit.has_seen_symbols = True
        if frame_owner(frame) is Owner.USER:
            self._audit.fall_back(how)

    def _mute(self, frame: FrameType) -> Callback:
        self._muted = contextlib.ExitStack()
        is_import, is_users = frame.f_code in _IMPORTING, self._responsible(frame) is Owner.USER
        if is_import:
            # A module is imported only once, so its tensors must be real ones.
            self._muted.enter_context(self._outside())
        elif is_users and isinstance(logger := frame.f_locals.get("self", logging.root), logging.Logger):
            self.watch.setting(partial(_threshold_of, logger))

        def until_return(frame: FrameType, event: str, result: Any) -> Callback:
            if event == "return" and self._muted is not None:
                self._muted.close()
                self._muted = None
                if is_users and isinstance(result, ModuleType):
                    self._audit.aside(self.watch.value, result, "a module that it imports")
            return until_return

        return until_return

    # ---- C code ----------------------------------------------------------------------------------

    def on_native(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or function in self._harmless or self._muted is not None or not self._audit.is_listening:
            return
        receiver = getattr(function, "__self__", None)
        method = type(receiver), function.__name__
        if method in self._harmless or (owner := frame_owner(frame)) >= Owner.PURE_STANDARD:
            return
        if function in self._getters and owner is not Owner.USER:
            return
        if self._audit.aside(natives.effect_of, function) is Effect.NONE:
            is_function = receiver is None or issubclass(type(receiver), type) or private.is_function_holder(receiver)
            self._harmless.add(function if is_function else method)
        else:
            self._audit.aside(self._judge, function, frame)

    def _judge(self, native: Any, frame: FrameType | None = None) -> None:
        """``frame`` is about to call ``native``. Without a frame, the user's code has only got hold of it.

        That counts too, since the interpreter reports neither calls from C code, such as ``map``, nor most of NumPy's.
        """
        if (effect := natives.effect_of(native)) is Effect.NONE:
            return
        is_users = frame is None or self._responsible(frame) is Owner.USER
        is_direct = frame is None or frame_owner(frame) is Owner.USER
        reason = effect.value.format(natives.name_of(native))
        match effect:
            case Effect.GETS_SETTING:
                if not self._guard_setting(native, compare=is_direct) and is_users:
                    self._audit.fall_back(reason)
            case Effect.SETS_SETTING:
                # A context manager puts back what it changes.
                names = {each.f_code.co_name for each in callers(frame, self._audit.base)}
                self._audit.fall_back(reason, fatal=names.isdisjoint(("__enter__", "__exit__")))
            case Effect.DRAWS | Effect.SEEDS if frame is None or self._responsible(frame) is not Owner.TRACER:
                self._audit.fall_back(reason, fatal=True)
            case Effect.READS_CLOCK if is_users:
                self._audit.fall_back(reason)
            case Effect.READS_IDENTITY if is_direct:
                self._audit.fall_back(reason)
            case Effect.UNKNOWN if is_users and (is_direct or native is not sys._getframe):
                self._audit.fall_back(reason, fatal=True)

    def _guard_setting(self, getter: Any, *, compare: bool) -> bool:
        """Return whether ``getter`` takes no arguments and gives a plain value, as it must to be guarded."""
        try:
            value = getter()
        except (TypeError, RuntimeError):
            return False
        if not isinstance(value, (*VALUES, tuple)):
            return False
        if getter not in self._getters:
            self._getters.add(getter)
            self.watch.setting(getter)
        if compare:
            self._seen_by_user[getter] = value
        return True

    def _responsible(self, frame: FrameType, through: tuple[Owner, ...] = (Owner.FRAMEWORK,)) -> Owner:
        """On whose behalf ``frame`` runs: the nearest caller outside torch and the standard library."""
        owners = map(frame_owner, callers(frame, self._audit.base))
        skipped = (*through, Owner.STANDARD, Owner.PURE_STANDARD)
        return next((each for each in owners if each not in skipped), Owner.TRACER)


def _knows_symbols(frame: FrameType) -> bool:
    return is_within(frame.f_globals.get("__name__", ""), "torch") or frame.f_code.co_name == "__instancecheck__"


def _has_symbols(values: Iterable[Any]) -> bool:
    return any(issubclass(type(each), SYMBOLIC) for each in values)


def _is_catching(frame: FrameType) -> bool:
    return any(frame.f_lasti in offsets for offsets in bytecode.catching_ranges(frame.f_code))


def _is_context_manager(generator: FrameType) -> bool:
    return generator.f_back is not None and generator.f_back.f_code.co_name == "__enter__"


def _threshold_of(logger: logging.Logger) -> tuple[int, bool, int]:
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


def _value_of(path: tuple[str, ...], frame: FrameType) -> Any:
    """The value of a variable and its attributes, found without running any code. ``MISSING`` if that takes code."""
    if not path:
        return MISSING
    value = frame.f_locals.get(path[0], frame.f_globals.get(path[0], frame.f_builtins.get(path[0], MISSING)))
    for name in path[1:]:
        if isinstance(value, nn.Module) and any(name in vars(value)[table] for table in private.MEMBER_TABLES):
            value = nn.Module.__getattr__(value, name)
        elif torch.is_tensor(value) or hasattr(value := inspect.getattr_static(value, name, MISSING), "__set__"):
            return MISSING
    return value
