"""The result of planning, and its file. Nothing here imports torch."""

from fxsplit.plans.plan import Findings, LastCall, Plan, Weight, parse_plan

__all__ = ["Findings", "LastCall", "Plan", "Weight", "parse_plan"]
