"""Looks up other libraries' private names when they are first needed. ``purpose`` ends "fxsplit needs it to"."""

from __future__ import annotations

import functools
from typing import Any

from fxsplit._compat.features import Feature
from fxsplit.errors import warn


def required(path: str, purpose: str) -> Any:
    """The object at ``"module:attribute"``. Without it, an error names the library's version."""
    found = (feature := Feature(purpose)).needs(path)
    feature.check()
    return found


@functools.cache
def optional(path: str, purpose: str) -> Any:
    """The object at ``"module:attribute"``, or None after one warning that names the library's version."""
    found = (feature := Feature(purpose)).needs(path)
    if feature.problem:
        warn(f"{feature.problem}. It goes on without that.")
    return None if feature.problem else found
