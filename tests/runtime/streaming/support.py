"""Models that are too large for their devices."""

import contextlib
import copy

from torch import nn

import fxsplit
from tests import simdev
from tests.device_memory import cap

ONE = ["sim:0"]


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def chain(width=256, depth=12):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def offloaded(model, devices=ONE, share=0.6, **options):
    """On devices that together have room for ``share`` of the weights. Also returns an untouched copy."""
    reference = copy.deepcopy(model)
    cap(devices, share * size_of(model) / len(devices))
    return fxsplit.compile(model, devices=devices, offload=True, **options), reference


def on_host(model):
    return {name for name, each in model.named_parameters() if each.is_cpu}


@contextlib.contextmanager
def loading(size_bytes, devices=ONE):
    """At least this much is copied to the devices, and so it is not the host that computes."""
    before = sum(simdev.usage(device).bytes_received for device in devices)
    yield
    assert sum(simdev.usage(device).bytes_received for device in devices) - before >= size_bytes > 0
