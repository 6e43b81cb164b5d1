"""Copies between any two devices."""

from __future__ import annotations

import torch

from fxsplit.devices import Arriving, backend_at


def transfer(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Copy ``tensor`` to ``device``, differentiably. This is the target of a graph's transfer nodes."""
    device = torch.device(device)
    return backend_at(device, tensor.device).transfer(tensor, device)


def send(tensor: torch.Tensor, device: torch.device) -> Arriving:
    """Start copying ``tensor``, after the work that is queued on its device now. No gradient flows back."""
    return backend_at(device, tensor.device).send(tensor, device)
