"""Pipeline, tensor and data parallelism under ``torchrun``: planned by fxsplit, and run by PyTorch's own engine."""

from fxsplit.distributed.api import compile, plan

__all__ = ["compile", "plan"]
