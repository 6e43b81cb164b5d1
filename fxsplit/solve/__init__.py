"""The planner: from a problem in plain numbers to stages on devices. Nothing here imports torch."""

from fxsplit.solve.simulation.evaluate import Evaluation, evaluate
from fxsplit.solve.solver import bound_s, solve
from fxsplit.solve.statement import Cost, DeviceSpec, Goal, Host, Problem, SiteCosts, Solution, Stage, Streamable, Value

__all__ = [
    "Cost",
    "DeviceSpec",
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
