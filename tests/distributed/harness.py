"""Runs many scenarios in one job, since a rank takes seconds to start. The oracle is the plain model in each rank."""

import copy
import datetime
import json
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
    """Write each scenario's failure, or null, to a file for each rank in the folder that the command names."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    # fxsplit's warnings point at its caller: a scenario, this file, or an example.
    warnings.filterwarnings("error", module=r"fxsplit|tests\.|__main__|<run_path>")
    outcomes = {}
    for scenario in scenarios:
        if sys.argv[2:] and scenario.__name__ not in sys.argv[2:]:
            continue
        torch.manual_seed(0)
        try:
            scenario()
            outcomes[scenario.__name__] = None
        except (Exception, pytest.fail.Exception):
            outcomes[scenario.__name__] = traceback.format_exc()
        (folder() / f"rank{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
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
