"""Looks up other libraries' names when they are first needed. A ``purpose`` completes "fxsplit needs it to ..."."""

from __future__ import annotations

import functools
import sys
from typing import Any

from fxsplit._compat.features import Feature
from fxsplit.errors import warn


def loaded_class(path: str) -> Any:
    """The class at ``"module:name"`` if the user has imported it. Otherwise ``()``, of which nothing is an instance."""
    module, _, name = path.partition(":")
    return getattr(sys.modules.get(module), name, ())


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
