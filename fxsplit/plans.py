"""The result of planning: where every part of a model goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fxsplit.solve.problem import Solution


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, and the device that holds it."""

    shape: tuple[int, ...]
    device: str


@dataclass(frozen=True, repr=False)
class Plan:
    """A placement keyed by module and parameter path, so that it serves every graph of one model.

    Attributes:
        model: The name of the model's class.
        inputs: The inputs that it was made for, such as ``input_ids: int64[32, 128]``.
        weights: Every parameter and buffer by path; a tied one under its first path.
        batch_size: The size of the dimension that micro-batches divide; 1 if there is none.
        mixing: The op, module and line that keep samples from being pipelined throughout, if any.
        eager: Why the model cannot run as a graph, with the user's line, if it cannot.
    """

    model: str
    inputs: tuple[str, ...]
    objective: str
    weights: Mapping[str, Weight]
    solution: Solution
    batch_size: int = 1
    mixing: str | None = None
    eager: str | None = None
