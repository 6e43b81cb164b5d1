"""Short names for long runs of modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate


def ancestry(name: str) -> list[str]:
    """``a.b.c`` gives ``a``, ``a.b`` and ``a.b.c``."""
    return list(accumulate(name.split("."), lambda parent, child: f"{parent}.{child}"))


def shared_depth(first: str, second: str) -> int:
    """How many modules, the root aside, a cut between the two would enter."""
    return len(set(ancestry(first)) & set(ancestry(second)))


def outermost(stages: Sequence[Sequence[str]]) -> list[list[str]]:
    """For each stage, the fewest modules that hold all of its names and none of another stage's."""
    owners = Counter(path for names in stages for path in {path for name in names for path in ancestry(name)})
    return [
        list(dict.fromkeys(next((path for path in ancestry(name) if owners[path] == 1), name) for name in names))
        for names in stages
    ]


def shortened(name: str, width: int) -> str:
    """Without as many of its outer modules as it takes to fit, where that is enough."""
    parts = name.split(".")
    tails = (".." * bool(start) + ".".join(parts[start:]) for start in range(len(parts)))
    return next((tail for tail in tails if len(tail) <= width), name)


def span(names: Iterable[str]) -> str:
    """One module, or the first and the last of several."""
    first, *rest = (name or "(model)" for name in names)
    return f"{first} to {rest[-1]}" if rest else first
