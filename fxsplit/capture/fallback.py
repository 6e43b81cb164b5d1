"""Why a call runs the model's own Python instead of a graph."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fxsplit._compat.features import MissingNameError
from fxsplit.capture.program import Program
from fxsplit.errors import FxsplitError

#: A mistake in the options, a lack of memory, a failing device, or a warning that the user has made an error.
_FOR_THE_USER = (FxsplitError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, Warning)


@dataclass(frozen=True)
class Fallback:
    """
    Attributes:
        reason: The rest of a sentence that begins with "the model".
        is_fault: Whether the cause is an error in fxsplit, and not something that the model does.
        is_chosen: Whether it is only to save memory or a trace, so that parts of the call get no graphs either.
        program: A thorough trace's program that is true for the call's shapes, if there is one. It serves planning.
    """

    reason: str
    is_fault: bool = False
    is_chosen: bool = False
    program: Program | None = field(default=None, compare=False, repr=False)

    @classmethod
    def after(cls, error: Exception) -> Fallback:
        """The fallback for an error in capture, planning or lowering. One that is meant for the user is raised."""
        if isinstance(error, MissingNameError):
            return cls(f"cannot be traced: {str(error).rstrip('.')}", is_fault=True)
        if isinstance(error, _FOR_THE_USER):
            raise error
        frame, summary = traceback.extract_tb(error.__traceback__)[-1], str(error).strip().partition("\n")[0][:200]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return cls(f"met an error inside fxsplit, {type(error).__name__}: {summary} ({where})", is_fault=True)
