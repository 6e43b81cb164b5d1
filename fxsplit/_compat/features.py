"""Looks up other libraries' private names, so that a release which drops one turns off only what needs it.

A name is looked up once, and the object itself is returned, so using it costs nothing more than an import would:

    GRAPHS = Feature("run a model as a graph")
    FakeTensor = GRAPHS.needs("torch._subclasses.fake_tensor:FakeTensor")
    copy_on_write = find("torch:_lazy_clone", otherwise=torch.clone)
"""

from __future__ import annotations

import pkgutil
import sys
from typing import Any, NoReturn

from fxsplit.errors import FxsplitError


class MissingNameError(FxsplitError):
    """The installed version of a library lacks a private name that fxsplit uses."""


def find(path: str, *, otherwise: Any) -> Any:
    """The object at ``"module:attribute"``, or a substitute that gives the same results."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


class Feature:
    """Something that fxsplit can do only if all the names that it ``needs`` exist.

    Args:
        purpose: The end of the sentence "fxsplit needs it to ...".
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        #: Which name is missing from which version. None if the feature is available.
        self.problem: str | None = None

    def needs(self, path: str) -> Any:
        """The object at ``"module:attribute"``. If there is none, a class that raises this feature's error when used.

        That class can still be subclassed and put in a tuple or a union, so modules that do so can be imported.
        """
        if (found := find(path, otherwise=_Missing)) is not _Missing:
            return found
        name = path.replace(":", ".").rstrip(".")
        library = name.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "(not installed)")
        self.problem = self.problem or f"{library} {version} has no {name}, which fxsplit needs to {self._purpose}"
        return _Missing(name.rpartition(".")[2], (), {"feature": self})

    def check(self) -> None:
        """Raise ``MissingNameError`` unless the feature is available."""
        if self.problem:
            self.refuse()

    def refuse(self) -> NoReturn:
        raise MissingNameError(f"{self.problem}. Upgrade fxsplit, or install an earlier version of that library.")


class _Missing(type):
    feature: Feature

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls.feature.refuse()

    def __instancecheck__(cls, instance: Any) -> NoReturn:
        cls.feature.refuse()

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and its tools probe classes for such attributes.
            raise AttributeError(name)
        cls.feature.refuse()
