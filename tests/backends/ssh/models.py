"""Small models with a ``near`` and a ``far`` part."""

import copy
import functools

import torch
from torch import nn

import fxsplit
from tests.support import split


class Net(nn.Module):
    def __init__(self, far=None, width=16):
        super().__init__()
        self.near = nn.Linear(8, 16)
        self.far = far or nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 4))

    def forward(self, x):
        return self.far(self.near(x))


def spread(model, device, local="cpu", **options):
    """The model with ``far`` on ``device``, and an untouched copy."""
    return split(model, [local, device], pin={"near": local, "far": device}, objective="time", **options)


def placed(device):
    """``spread(Net(), device)``, already in place, by a plan that is made only once."""
    reference = Net()
    return fxsplit.compile(copy.deepcopy(reference), plan=_plan(device)), reference


@functools.cache
def _plan(device):
    pin = {"near": "cpu", "far": device}
    return fxsplit.plan(Net(), devices=["cpu", device], pin=pin, microbatches=1, example_args=torch.empty(4, 8))


def train(model, optimizer, steps=3, before_step=lambda: None):
    data = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for x in torch.randn(2, 4, 8, generator=data):
            model(x).square().mean().backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def is_remote(tensor):
    return "ssh://" in repr(tensor)


def address_of(device, tensor):
    """For a host to call: where a tensor's memory is, without claiming it for writing."""
    return torch._C._data_address(tensor)
