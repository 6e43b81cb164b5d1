"""The planner: from a problem in plain numbers to stages on devices. Nothing here imports torch."""

from fxsplit.solve.crossings import Crossing
from fxsplit.solve.evaluate import Evaluation, evaluate
from fxsplit.solve.planner import bound_s, solve
from fxsplit.solve.problem import Cost, Device, Goal, Host, Problem, SiteCosts, Solution, Stage, Streamable, Value

__all__ = [
    "Cost",
    "Crossing",
    "Device",
    "Evaluation",
    "Goal",
    "Host",
    "Problem",
    "SiteCosts",
    "Solution",
    "Stage",
    "Streamable",
    "Value",
    "bound_s",
    "evaluate",
    "solve",
]
