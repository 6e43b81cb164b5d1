"""Baselines and limits for the memory of simulated devices."""

import gc

import torch

from tests import simdev


def live_bytes(device):
    """Memory in use, as a baseline: without the garbage that Python might free in the middle of a measurement."""
    gc.collect()
    return torch.accelerator.memory_allocated(device)


def cap(devices, size_bytes):
    """Leave ``size_bytes`` free on each device."""
    for device in devices:
        simdev.set_device(device, memory=live_bytes(device) + int(size_bytes))
