"""The planner: from a problem in plain numbers to stages on devices. Nothing here imports torch."""

from fxsplit.solve.evaluate import Crossing, Evaluation, evaluate
from fxsplit.solve.planner import solve
from fxsplit.solve.problem import Cost, Device, Goal, Problem, Solution, Stage, Unit, Value

__all__ = [
    "Cost",
    "Crossing",
    "Device",
    "Evaluation",
    "Goal",
    "Problem",
    "Solution",
    "Stage",
    "Unit",
    "Value",
    "evaluate",
    "solve",
]
