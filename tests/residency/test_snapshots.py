"""``.cpu()`` of a weight is a copy, wherever fxsplit keeps the weight."""

import copy
import weakref

import pytest
import torch
from torch import nn

import fxsplit
from tests.residency.test_moving import BESIDE_CPU, SPLIT, STREAMED, assert_same, batch, train
from tests.runtime.streaming.conftest import streaming_everything  # noqa: F401
from tests.runtime.streaming.support import chain

pytestmark = [pytest.mark.usefixtures("streaming_everything")]
ON_THE_HOST = pytest.mark.parametrize("options", [SPLIT, STREAMED, BESIDE_CPU], ids=["split", "streamed", "cpu stage"])


def snapshots(model):
    weight = model[2].weight
    return [
        {name: each.cpu() for name, each in model.state_dict().items()},
        weight.cpu(),
        weight.detach().to(torch.device("cpu")),
        weight.data.t()[1:].float().to("cpu"),
        weight.detach().to(device="cpu", dtype=torch.float32),
        torch.from_numpy(weight.detach().cpu().numpy()),
        torch.from_numpy(weight.numpy(force=True)),
    ]


@ON_THE_HOST
def test_snapshots_do_not_follow_training(options):
    def program(place):
        model = place(chain(8, 2).append(nn.BatchNorm1d(8)))
        taken = [snapshots(model)]
        train(model, lambda: taken.append(snapshots(model)))
        return taken

    assert_same(program, options)


@ON_THE_HOST
def test_gradients_optimizer_state_and_copies_of_the_model(options):
    def program(place):
        model, taken = place(chain(8, 2)), []
        optimizer, weight = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), model[2].weight
        for _ in range(2):
            model(batch()).sum().backward()
            optimizer.step()
            taken += weight.grad.cpu(), optimizer.state[weight]["momentum_buffer"].cpu()
        average = copy.deepcopy(model)
        taken.append(average[2].weight.data.cpu())
        average[2].weight.data.zero_()
        return taken

    assert_same(program, options)


def test_nothing_else_is_copied_and_torch_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr("fxsplit.residency.snapshots._ACCOUNTS", weakref.WeakSet())
    method, other = torch.Tensor.to, torch.zeros(3)
    on_cpus, model = fxsplit.compile(chain(8, 2), devices="cpu:0,cpu:1"), fxsplit.compile(chain(8, 2), **SPLIT)
    assert torch.Tensor.to is method
    assert other.cpu() is other
    assert torch.compile(lambda w: w.to("cpu") + 1, backend="eager", fullgraph=True)(model[0].weight).shape == (8, 8)
    assert on_cpus[0].weight.cpu() is on_cpus[0].weight
    fxsplit.restore(on_cpus, "cpu")
    model(batch())
    assert "to" not in vars(torch.Tensor)
