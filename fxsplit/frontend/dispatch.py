"""Finds what runs a call: a graph that is ready to go, or a fallback that says why there is none."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program_cache import Entry, ProgramCache
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture
from fxsplit.frontend.executable import Executable
from fxsplit.lower.partition import UnplaceableError
from fxsplit.options import Options
from fxsplit.plans import LastCall, Plan
from fxsplit.residency.request import Request
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.streaming.loader import Loader, Streamed

Trace = Callable[[Callable[..., Any], Inputs, Sequence[Shapes]], Capture]


@dataclass(frozen=True)
class GraphCall:
    """A call whose graph has been lowered. Nothing of it has happened yet."""

    entry: Entry
    executable: Executable
    batch: Batch
    request: Request

    @property
    def described(self) -> LastCall:
        batch, is_compiled = self.batch, self.executable.target.is_compiled
        return LastCall("graph", batch.microbatches, along_tokens=batch.along_tokens, is_compiled=is_compiled)

    def run(self, loader: Loader | None) -> Any:
        run = self.executable.train if self.request.is_train_step else self.executable
        return run(self.batch, self.request.inputs, loader)


class Dispatcher:
    """The graphs of one model in one placement."""

    def __init__(self, options: Options, trace: Trace, streamed: Streamed) -> None:
        self._options, self._trace, self._streamed = options, trace, streamed
        self._caches: defaultdict[tuple[nn.Module, str], ProgramCache] = defaultdict(ProgramCache)
        #: Functions on which capture itself failed, and for which arguments. It is not tried again for those.
        self._faults: dict[tuple[nn.Module, str], tuple[tuple[Any, ...], Fallback]] = {}

    def find(self, request: Request, traced: Capture | None = None) -> Entry | Fallback:
        """The entry with the program that is true for ``request``. ``traced`` is a trace of it, if there is one."""
        if self._options.mode == "eager":
            return Fallback('was compiled with mode="eager"')
        inputs, cache = request.inputs, self._caches[request.key]
        if (fault := self._faults.get(request.key)) and fault[0] == inputs.signature():
            return fault[1]
        try:
            if traced is not None and not inputs.opaque:
                entry = cache.add(inputs, traced)
            else:
                entry = cache.lookup(inputs, functools.partial(self._trace, request.function))
        except Exception as error:
            fallback = Fallback.after(error)
            self._faults[request.key] = inputs.signature(), fallback
            return fallback
        return entry if entry.program is not None else Fallback(str(entry.reason))

    def lower(
        self, entry: Entry, plan: Plan, request: Request, output_device: torch.device | None
    ) -> GraphCall | Fallback:
        """Place ``entry``'s program by ``plan``, and emit what ``request`` needs of it."""
        # The plan is stored too, so that its id stays its own.
        key = id(plan), output_device, compiler_around()
        try:
            if key not in entry.built:
                executable = Executable(entry, plan, self._options, request.inputs, output_device, self._streamed)
                entry.built[key] = plan, executable
            built = entry.built[key][1]
            if isinstance(built, Fallback):
                return built
            return GraphCall(entry, built, built.prepare(request.inputs, train=request.is_train_step), request)
        except UnplaceableError as error:
            fallback = Fallback(str(error))
        except Exception as error:
            fallback = Fallback.after(error)
        entry.built[key] = plan, fallback
        return fallback
