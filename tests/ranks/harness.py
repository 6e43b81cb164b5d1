"""Runs many scenarios in one job, since a rank takes seconds to start. The oracle is the plain model in each rank."""

import copy
import datetime
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import fxsplit.distributed

TOLERANCE = {"rtol": 1e-3, "atol": 2e-5}


def run(scenarios):
    """Run the scenarios that the command names, or else those that have no outcome in its folder yet.

    An outcome is a file for each rank: empty, or the failure. A failure puts the ranks out of step, so it ends the job.
    """
    begun = {path.stem for path in folder().iterdir()}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    dist.barrier()
    # fxsplit's warnings point at its caller: a scenario, this file, or an example.
    warnings.filterwarnings("error", module=r"fxsplit|tests\.|__main__|<run_path>")
    for scenario in scenarios:
        if scenario.__name__ not in sys.argv[2:] if sys.argv[2:] else scenario.__name__ in begun:
            continue
        outcome = folder() / f"{scenario.__name__}.{dist.get_rank()}"
        outcome.write_text("It did not end.")
        torch.manual_seed(0)
        try:
            scenario()
        except (Exception, pytest.fail.Exception):
            outcome.write_text(traceback.format_exc())
            os._exit(1)
        outcome.write_text("")
        dist.barrier()


def folder():
    return Path(sys.argv[1])


class Pair:
    """A compiled model and the plain one, each with an optimizer, to be taken through the same steps."""

    def __init__(self, plain, batch, optimizer=None, compiled=None, **options):
        self.plain, self.batch = plain, batch
        self.model = compiled or fxsplit.distributed.compile(copy.deepcopy(plain), batch()[:1], **options)
        build = optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=True))
        self.optimizers = [build(each.parameters()) for each in (self.model, plain)]

    def backward(self, *sizes, loss_fn=F.cross_entropy, tolerance=TOLERANCE):
        batches = [self.batch(*sizes) for _ in range(self.model.dp_size)]
        want = sum(loss_fn(self.plain(x), y) for x, y in batches) / len(batches)
        want.backward()
        x, y = batches[self.model.dp_rank]
        torch.testing.assert_close(self.model.train_step(x, target=y, loss_fn=loss_fn), want.detach(), **tolerance)
        self.assert_same_gradients(tolerance)

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, *sizes, steps=2, **options):
        for _ in range(steps):
            self.backward(*sizes, **options)
            self.update()
        self.assert_same_state()
        return self

    def assert_same_gradients(self, tolerance=TOLERANCE):
        got = {name: whole(each.grad) for name, each in self.model.named_parameters()}
        torch.testing.assert_close(got, {name: self.plain.get_parameter(name).grad for name in got}, **tolerance)

    def assert_same_state(self):
        got, want = self.model.full_state_dict(), dict(self.plain.state_dict())
        assert list(got) == list(want)
        torch.testing.assert_close(got, want, **TOLERANCE)

    def assert_same_norm(self, max_norm, norm_type=2.0):
        want = torch.nn.utils.clip_grad_norm_(self.plain.parameters(), max_norm, norm_type)
        assert want > max_norm
        torch.testing.assert_close(fxsplit.clip_grad_norm_(self.model, max_norm, norm_type), want, **TOLERANCE)
        self.assert_same_gradients()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def held(model):
    return sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in model.parameters())


def report(model):
    return fxsplit.explain(model).to_dict()


def from_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
