"""Inputs and results inside objects of the user's classes."""

import pytest
import torch
from torch import nn

from tests.support import assert_close, assert_same_state, split

HOME = torch.device("sim:0")


class Box:
    def __init__(self, y):
        self.y = y


class Slots:
    __slots__ = ("unset", "y")
    __init__ = Box.__init__


class Attributes(dict):
    __getattr__ = dict.__getitem__


def nested(y):
    outer = Box(None)
    outer.y = Slots([(y, outer)])
    return outer


#: How to put a tensor into an object, and how to get it out.
KINDS = {
    "plain": (Box, lambda each: each.y),
    "slots": (Slots, lambda each: each.y),
    "dict": (lambda y: Attributes(y=y), lambda each: each.y),
    "nested": (nested, lambda each: each.y.y[0][0]),
}


class Net(nn.Module):
    def __init__(self, unwrap, finish):
        super().__init__()
        self.up, self.down, self.unwrap, self.finish = nn.Linear(4, 4), nn.Linear(4, 4), unwrap, finish

    def forward(self, batch):
        return self.finish(self, batch, self.down(self.up(self.unwrap(batch))))


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_comes_back_to_the_device_of_the_input(kind):
    (wrap, unwrap), x = KINDS[kind], torch.randn(2, 4)
    model, reference = split(Net(unwrap, lambda _, __, y: wrap(y)), split_at=["down"])
    got, want = unwrap(model(wrap(x.to(HOME)))), unwrap(reference(wrap(x)))
    assert got.device == HOME
    assert_close(got, want)
    got.sum().backward(), want.sum().backward()
    assert_same_state(model, reference)


def test_objects_that_others_hold_keep_their_identity_and_what_they_share():
    def finish(self, batch, y):
        batch.result, self.state.y, self.state.bias = y, y + 1, self.down.bias
        return batch, self.state

    net = Net(lambda batch: batch.y, finish)
    net.state = Box(None)
    model, _ = split(net, split_at=["down"])
    batch = Box(torch.randn(2, 4, device=HOME))
    batch.labels = labels = torch.ones(2, device="sim:1")
    given, state = model(batch)
    assert (given, state) == (batch, model.state)
    assert batch.result.device == state.y.device == HOME
    assert batch.labels is labels
    assert state.bias is model.down.bias
