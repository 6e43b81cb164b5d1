"""A deepcopy of a compiled model keeps its weights beside those of its original."""

import copy

import pytest
import torch
from torch import nn

import fxsplit
from tests.device_memory import cap
from tests.support import TWO, assert_close, devices_of

WIDTH = 256
LAYER_BYTES = 4 * WIDTH * WIDTH


def chain():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))


def homes(model):
    return [each.device for each in model.parameters()]


def test_it_follows_each_new_plan_even_if_it_was_called_first():
    model, x = fxsplit.compile(chain(), devices=TWO, objective="memory"), torch.randn(4, WIDTH)
    average = copy.deepcopy(model).requires_grad_(False)
    second = copy.deepcopy(average)
    want = average(x)
    with torch.no_grad():
        model(x)
    before = homes(model)
    assert homes(average) == homes(second) == before
    # With gradients for only the last layers, the balance of memory shifts.
    model[:6].requires_grad_(False)
    model(x).sum().backward()
    assert homes(average) == homes(second) == homes(model) != before
    assert_close(average(x), want)


def test_the_plan_leaves_room_for_it():
    model = fxsplit.compile(chain().requires_grad_(False), devices=TWO)
    reference = copy.deepcopy(model)
    cap(TWO, 11 * LAYER_BYTES)
    x = torch.randn(2, WIDTH)
    assert_close(model(x), reference(x))
    assert homes(reference) == homes(model)
    assert devices_of(model) == set(TWO)


def test_without_room_it_stays_and_says_so():
    model = fxsplit.compile(chain().requires_grad_(False), devices=TWO)
    snapshot = copy.deepcopy(model)
    cap(TWO, 6 * LAYER_BYTES)
    with pytest.warns(UserWarning, match="could not follow"):
        model(torch.randn(2, WIDTH))
    assert (devices_of(model), devices_of(snapshot)) == (set(TWO), {"cpu"})


def test_one_that_was_restored_or_trained_goes_its_own_way():
    model, x = fxsplit.compile(chain(), devices=TWO, objective="memory"), torch.randn(4, WIDTH)
    restored, trained = fxsplit.restore(copy.deepcopy(model)), copy.deepcopy(model)
    trained[:6].requires_grad_(False)
    trained(x).sum().backward()
    own = homes(trained)
    model(x).sum().backward()
    assert devices_of(restored) == {"cpu"}
    assert homes(trained) == own != homes(model)
