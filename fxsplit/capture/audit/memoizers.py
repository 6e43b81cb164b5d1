"""``functools.cache`` and ``lru_cache``, whose contents are state that no Python code is seen to read or write."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fxsplit._compat.torch_private import FakeTensor
from fxsplit.capture.audit.places import StatePlace
from fxsplit.capture.libraries import is_framework
from fxsplit.trees import flatten

MEMOIZER: Any = type(functools.cache(id))


class Memoized(StatePlace):
    """Guards that a cache still has the results that it had when the trace ended. It may gain others."""

    def __init__(self, memoizer: Any) -> None:
        self._memoizer = memoizer

    def readers(self) -> Iterator[Callable[[], Any]]:
        held = memoized_by(self._memoizer)
        yield lambda: set(map(id, held)) <= set(map(id, memoized_by(self._memoizer)))


def memoized_by(memoizer: Any) -> list[Any]:
    """The results in a cache. Only the garbage collector is shown them, ahead of the function that made them."""
    referents = gc.get_referents(memoizer)
    *links, table = referents[1 : next(at for at, each in enumerate(referents) if each is memoizer.__wrapped__)]
    # A cache of bounded size has a key, a result and a class for each of its links.
    return links[1::3] if links else list(table.values())


def all_memoizers() -> list[Any]:
    """This searches the whole heap, which takes as long as a small trace."""
    return [each for each in gc.get_referrers(MEMOIZER) if type(each) is MEMOIZER]


def forget_fakes(memoizers: Iterable[Any]) -> list[str]:
    """Empty each cache in which a trace has left a fake tensor, and name them."""
    names = []
    for each in memoizers:
        if not is_framework(getattr(each, "__module__", None)):
            held = [leaf for value in gc.get_referents(each) for leaf in flatten(value)[0]]
            if any(type(leaf) is FakeTensor for leaf in held):
                each.cache_clear()
                names.append(f"the cache of {each.__name__}")
    return names
