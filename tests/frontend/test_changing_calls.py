"""Calls that keep changing do not cost a trace or a plan each."""

import numpy as np
import pytest
import torch
from torch import nn

from tests import simdev, zoo
from tests.support import TWO, assert_same_step, balanced, count_traces, report, split


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x, scale=1):
        return super().forward(x) * scale


def test_an_int_argument_that_changes_shares_one_graph(monkeypatch):
    model, reference = balanced(Scaled(), mode="graph")
    for scale in (5, 9, 1, 0, -3):
        assert_same_step(model, reference, torch.randn(4, 8), scale=scale)
    traces = count_traces(monkeypatch)
    for scale in (4, 30, 1, 17):
        assert_same_step(model, reference, torch.randn(4, 8), scale=scale)
    assert not traces


def test_a_size_that_numpy_would_not_take_for_a_number_stays_an_int():
    class Asking(Scaled):
        def forward(self, x):
            return super().forward(x, 2 if np.isscalar(x.shape[0]) and x.shape[0] > 10 else 1)

    model, reference = balanced(Asking(), mode="graph")
    for rows in (5, 9, 20):
        assert_same_step(model, reference, torch.randn(rows, 8))


def test_tracing_stops_for_a_float_that_changes_and_says_so_once(monkeypatch):
    model, reference = balanced(Scaled())
    monkeypatch.setattr("fxsplit.capture.program_cache._TRACING_SHARE", 0)
    with pytest.warns(UserWarning, match="costs more than it saves") as warned:
        for step in range(22):
            assert_same_step(model, reference, torch.randn(4, 8), scale=step / 7)
    assert (len(warned), report(model)["mode"]) == (1, "eager")


def test_freezing_and_thawing_reuses_both_graphs(monkeypatch):
    model, reference = balanced(Scaled())
    for step in range(6):
        traces = count_traces(monkeypatch)
        for each in (model, reference):
            each[0].requires_grad_(step % 2 == 0)
        assert_same_step(model, reference, torch.randn(4, 8))
        assert step < 2 or not traces


def test_a_small_first_batch_does_not_decide_the_plan_of_large_ones():
    for device in TWO:
        simdev.set_device(device, slowdown=50)
    model, reference = split(zoo.bert_masked_lm(), objective="time")
    assert_same_step(model, reference, **zoo.labelled(1, 0)[1])
    assert_same_step(model, reference, **zoo.labelled(32, 0)[1])
    assert report(model)["speedup_over_one_device"] > 1.5


def test_switching_checkpointing_off_and_on_reuses_its_graph(monkeypatch):
    model, reference = balanced(zoo.llama(), mode="graph")
    ids = zoo.tokens(2, 6)
    for step in range(4):
        traces = count_traces(monkeypatch)
        for each in (model, reference) * 2:
            each.gradient_checkpointing_disable()
            each.gradient_checkpointing_enable()
        assert_same_step(model, reference, input_ids=ids, labels=ids)
        assert step < 2 or not traces
