"""The parameters that a model had before it was compiled. Nothing trains them, so an optimizer of them must not run."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxsplit.errors import FxsplitError
from fxsplit.runtime.optimizer_steps import Moment, at_every_step

_MARK = "_fxsplit_retired"


def retire(model: nn.Module) -> None:
    """Leave the model with tensors on the meta device, which is all that tracing needs, and free its memory."""
    at_every_step(Moment.START, refuse_retired)
    shells: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        options: Any = {"recurse": False, "remove_duplicate": False}
        for name, tensor in (*module.named_parameters(**options), *module.named_buffers(**options)):
            if tensor not in shells:
                shells[tensor] = torch.empty_like(tensor, device="meta")
                if isinstance(tensor, nn.Parameter):
                    shells[tensor] = nn.Parameter(shells[tensor], tensor.requires_grad)
                    vars(tensor)[_MARK] = vars(shells[tensor])[_MARK] = True
            setattr(module, name, shells[tensor])
    # This moves nothing. It lets layers that keep lists of their weights, as nn.LSTM does, make them anew.
    nn.Module.to(model, "meta")


def is_retired(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def refuse_retired(optimizer: torch.optim.Optimizer) -> None:
    if any(is_retired(each) for group in optimizer.param_groups for each in group["params"]):
        raise FxsplitError(
            f"This {type(optimizer).__name__} has the parameters from before fxsplit.distributed.compile, and would "
            "train nothing. Build the optimizer after compile, from parameters() of the model that compile returns."
        )
