"""Turns the fields of a saved plan, from a file or from a pickled model, into those of today's classes."""

from __future__ import annotations

import json
from typing import Any

Document = dict[str, Any]


def from_format_1(solution: Document) -> Document:
    """Format 1 called the sites ``units``, and had ``training`` in place of ``schedule``."""

    def renamed(fields: Document) -> Document:
        return {"sites" if name == "units" else name: value for name, value in {**fields}.items()}

    problem = renamed(solution["problem"])
    if not problem.pop("training", True):
        problem["schedule"] = "inference"
    return solution | {"problem": problem, "stages": list(map(renamed, solution["stages"]))}


def from_pickle(state: Document) -> Document:
    """A pickle of format 1 holds the solver's objects, which ``_compat.former_names`` loads as plain records."""
    fields: Document = json.loads(json.dumps(state, default=vars))
    return fields | {"solution": from_format_1(fields["solution"])}
