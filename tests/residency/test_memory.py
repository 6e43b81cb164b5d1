"""A call that is admitted fits, and one that does not fit raises DoesNotFitError."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests.support import TWO, assert_close, assert_same_step, devices_of, report


def chain(width, depth):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def peak_bytes(action):
    """The most that ``action`` and the weights take on all devices."""
    gc.collect()
    for device in TWO:
        torch.accelerator.reset_peak_memory_stats(device)
    action()
    return sum(map(torch.accelerator.max_memory_allocated, TWO))


class Picking(nn.Module):
    """Its trace stops at the first line, as a detector's soon does."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second, self.calls = chain(64, 2), nn.BatchNorm1d(64), chain(64, 4), 0

    def forward(self, x):
        self.calls += 1
        rows = torch.from_numpy(x[:, 0].cpu().numpy().argsort())[: len(x) // 2]
        return checkpoint(self.second, self.norm(self.first(x)).relu_()[rows], use_reentrant=False)


@pytest.mark.parametrize("examples", [False, True])
def test_a_model_whose_trace_stops_is_costed_from_its_first_call(examples):
    gc.collect()
    model, x, before = Picking(), torch.randn(4096, 64), peak_bytes(lambda: None)
    reference = copy.deepcopy(model)
    fxsplit.compile(model, devices=TWO, optimizer=None, example_args=(x,) if examples else None)
    assert_same_step(model, reference, x)
    assert model.calls == 1
    assert sum(stage["flops"] for stage in report(model)["stages"]) > 2 * 4096 * 64 * 64 * (2 + 2 + 2)
    assert_same_step(model, reference, x)
    assert devices_of(model) == {stage["device"] for stage in report(model)["stages"]}
    measured = peak_bytes(lambda: model(x).sum().backward()) - before
    assert 1 <= sum(report(model)["peak_bytes"].values()) / measured < 1.5


def test_a_plan_without_a_call_says_that_its_costs_are_guesses():
    with pytest.warns(UserWarning, match="guesses"):
        plan = fxsplit.plan(Picking(), devices=TWO, example_args=(torch.randn(8, 64),))
    assert len(report(plan)["stages"]) == 2


#: One entry for each time that the op is yet to run out of memory.
SHORTAGES = []


@torch.library.custom_op("tests::short_of_memory", mutates_args=())
def short_of_memory(x: torch.Tensor) -> torch.Tensor:
    if SHORTAGES:
        raise SHORTAGES.pop()
    return x.clone()


short_of_memory.register_fake(torch.empty_like)


class Unlucky(nn.Sequential):
    calls = None

    def forward(self, x):
        if self.calls is not None:
            self.calls += 1
        return short_of_memory(super().forward(x))


@pytest.mark.parametrize("mode", ["auto", "eager"])
@torch.no_grad()
def test_only_a_call_without_effects_gets_a_second_try(mode):
    model, x = fxsplit.compile(Unlucky(*chain(8, 2)), devices=TWO, mode=mode), torch.randn(4, 8)
    want = model(x)
    SHORTAGES.append(torch.OutOfMemoryError())
    with pytest.warns(UserWarning, match="tries the call again"):
        assert_close(model(x), want)
    model.calls = 0
    model(x)
    SHORTAGES.append(torch.OutOfMemoryError())
    with pytest.raises(fxsplit.DoesNotFitError, match="not repeated"):
        model(x)
    assert model.calls == 2
