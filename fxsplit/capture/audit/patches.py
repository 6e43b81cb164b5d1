"""What a trace replaces for the whole process. On any other thread, each replacement only passes its call on."""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import logging
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.auditor import Audit
from fxsplit.capture.audit.owners import Owner, callers, frame_owner
from fxsplit.capture.audit.watch import Watch
from fxsplit.interrupts import Patch

_ASSIGNING = (nn.Module.__setattr__.__code__, nn.Module.__delattr__.__code__)
#: The code that looks in a module's ``__dict__`` only for its tables of parameters, buffers and submodules.
_READING_TABLES = (nn.Module.__getattr__.__code__, nn.Module.register_buffer.__code__, *_ASSIGNING)
#: The Python modules whose functions draw from one hidden generator, by the name that reasons give them.
_GENERATORS: dict[str, Any] = {"Python": random, "NumPy": np.random}


class Patches:
    """
    Attributes:
        warnings: Functions that give the warnings of the user's code again.
        lines: For each attribute of a module, the line that assigned it, or else the first one known to have read it.
    """

    def __init__(self, audit: Audit, watch: Watch) -> None:
        self.warnings: list[Callable[[], None]] = []
        self.lines: dict[str, str] = {}
        self._audit, self._watch = audit, watch

    def all(self) -> list[Patch]:
        return [
            (nn.Module, "__getattribute__", self._attribute_reader()),
            (private.CheckpointFunction, "apply", self._reentrant_checkpoint()),
            private.refusing_checkpoints(private.TRACED_CHECKPOINTS, self._audit.is_mine)
            if private.TRACED_CHECKPOINTS.problem
            else (torch.utils.checkpoint, private.CheckpointScope.__name__, self._checkpoint_scope),
            (nn.RNNBase, "flatten_parameters", self._diverted(nn.RNNBase.flatten_parameters, lambda _: None)),
            (builtins, "print", self._diverted(print, self._print)),
            (warnings, "warn", self._warner()),
            (logging.Logger, "callHandlers", self._log_handler()),
            *self._generators(),
        ]

    def _diverted(self, original: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (instead if self._audit.is_mine() else original)(*args, **kwargs)

    # ---- modules ---------------------------------------------------------------------------------

    def _attribute_reader(self) -> Callable[[nn.Module, str], Any]:
        # By a module's id, the attributes that the watch knows all about.
        known: dict[int, set[str]] = defaultdict(set)
        audit, override, get = self._audit, private.CALL_OVERRIDE, object.__getattribute__

        def read(module: nn.Module, name: str) -> Any:
            if audit.is_listening and name not in (names := known[id(module)]):
                reader = sys._getframe(1)
                if (name != "__dict__" or reader.f_code is not _READING_TABLES[0]) and audit.is_mine():
                    audit.unaudited(audit.aside, self._on_read, module, name, reader, names)
            # Hide what ``module.compile()`` made, which would bypass the tracer. The tracer notes it instead.
            return None if name == override and audit.is_mine() else get(module, name)

        return read

    def _on_read(self, module: nn.Module, name: str, reader: FrameType, known: set[str]) -> None:
        members = object.__getattribute__(module, "__dict__")
        if name != "__dict__" or not (reader.f_code in _READING_TABLES or frame_owner(reader) is Owner.TRACER):
            if name not in self.lines:
                self.lines[name] = self._audit.line()
            self._watch.attribute(module, members, name)
            # The watch keeps the module alive, and has taken its hooks along with its first attribute.
            known.update((name, *private.HOOK_TABLES))
        elif reader.f_code is _ASSIGNING[0]:
            self.lines[reader.f_locals["name"]] = self._audit.line()
            self._watch.assignment(module, members, reader.f_locals["name"])

    def _checkpoint_scope(self, frame: Any) -> contextlib.AbstractContextManager[Any]:
        return self._audit.checkpointed() if self._audit.is_mine() else private.CheckpointScope(frame)

    def _reentrant_checkpoint(self) -> Callable[..., Any]:
        def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
            # Unless an argument needs a gradient, this kind of checkpoint gives none to the weights inside.
            differentiable = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
            with self._audit.checkpointed() if differentiable and torch.is_grad_enabled() else torch.no_grad():
                return function(*args)

        return self._diverted(private.CheckpointFunction.apply, apply)

    # ---- effects that belong to the real call ----------------------------------------------------

    def _print(self, *args: Any, **kwargs: Any) -> None:
        self._audit.fall_back("prints")

    def _warner(self) -> Callable[..., None]:
        original = warnings.warn

        def warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
            # A library may warn only once, so it does so now. The tracer's own warnings are dropped.
            if not self._audit.is_tracing_thread() or (self._audit.is_mine() and not self._audit.is_users_doing()):
                original(message, category, max(stacklevel, 1) + 1, *args, **kwargs)
            elif self._audit.is_mine():
                frames = [*callers(sys._getframe(1), self._audit.base)]
                frame = frames[min(max(stacklevel, 1), len(frames)) - 1]
                self.warnings.append(_repeater(message, category or UserWarning, frame))

        return warn

    def _log_handler(self) -> Callable[[logging.Logger, logging.LogRecord], None]:
        original = logging.Logger.callHandlers

        def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
            if self._audit.is_mine() and self._audit.is_users_doing():
                self._audit.fall_back("logs a message")
            elif not (self._audit.is_tracing_thread() and record.name == private.FakeTensor.__module__):
                original(logger, record)

        return handle

    def _generators(self) -> Iterator[Patch]:
        """The model draws from a copy of each global generator, which other threads go on using."""
        for kind, module in _GENERATORS.items():
            generator = module.random.__self__
            twin = functools.cache(functools.partial(copy.deepcopy, generator))
            for name in (each for each in module.__all__ if hasattr(generator, each)):
                draw = functools.partial(self._draw, kind, twin, name)
                yield module, name, self._diverted(getattr(module, name), draw)

    def _draw(self, kind: str, generator: Callable[[], Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._audit.fall_back(f"draws {kind} random numbers")
        return self._audit.unaudited(lambda: getattr(generator(), name)(*args, **kwargs))


def _repeater(message: Any, category: type[Warning], frame: FrameType) -> Callable[[], None]:
    """A function that gives the warning as if from the line that ``frame`` is on."""
    module, registry = (
        frame.f_globals.get("__name__", "<string>"),
        frame.f_globals.setdefault("__warningregistry__", {}),
    )
    where = frame.f_code.co_filename, frame.f_lineno, module, registry
    return functools.partial(warnings.warn_explicit, message, category, *where)
