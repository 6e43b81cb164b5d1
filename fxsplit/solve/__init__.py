"""The planner: from a problem in plain numbers to stages on devices. Nothing here imports torch."""

from fxsplit.solve.simulation.evaluate import Evaluation, evaluate
from fxsplit.solve.solver import alone_s, bound_s, solve
from fxsplit.solve.statement import (
    Axis,
    Cost,
    Decoding,
    DeviceSpec,
    Goal,
    Group,
    Host,
    Problem,
    SiteCosts,
    Solution,
    Stage,
    Streamable,
    Traffic,
    Value,
)

__all__ = [
    "Axis",
    "Cost",
    "Decoding",
    "DeviceSpec",
    "Evaluation",
    "Goal",
    "Group",
    "Host",
    "Problem",
    "SiteCosts",
    "Solution",
    "Stage",
    "Streamable",
    "Traffic",
    "Value",
    "alone_s",
    "bound_s",
    "evaluate",
    "solve",
]
