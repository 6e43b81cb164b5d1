import random
import types

import pytest
import torch
from torch import nn

import fxsplit.frontend.dispatch
import fxsplit.solve
from fxsplit.capture import program_cache
from tests import zoo
from tests.support import assert_same_step, balanced, count_traces, report


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


@pytest.mark.parametrize("build", [zoo.bert_masked_lm, zoo.llama])
def test_dynamic_padding_needs_one_more_capture_and_no_new_plan(build, monkeypatch):
    captures, solves = (
        counted(monkeypatch, fxsplit.frontend.dispatch, "capture"),
        counted(monkeypatch, fxsplit.solve, "solve"),
    )
    model, reference = balanced(build(), microbatches=2)
    for growth in random.Random(0).sample(range(-2, 14), 8):
        assert_same_step(model, reference, **zoo.labelled(4, growth)[1])
    assert (len(captures), len(solves), report(model)["microbatches"]) == (1, 1, 2)


class Sized(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (2 if (x.shape[0] > 8) is True else 1)


def test_a_comparison_of_sizes_is_true_or_false():
    model, reference = balanced(Sized(nn.Linear(8, 8), nn.Linear(8, 8)))
    for rows in (4, 6, 12):
        assert_same_step(model, reference, torch.randn(rows, 8))


def test_an_int_argument_that_a_library_tells_from_a_tensor_can_be_symbolic(monkeypatch):
    model, reference = balanced(zoo.llama())
    for kept in (2, 3, 4, 5):
        traces = count_traces(monkeypatch)
        assert_same_step(model, reference, zoo.tokens(2, kept), logits_to_keep=kept, use_cache=False)
    assert not traces


class Introspective(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * self.__dict__.get("scale", 1)


def test_placing_a_model_that_reads_its_dict_costs_no_trace(monkeypatch):
    traces = count_traces(monkeypatch)
    model, reference = balanced(Introspective(nn.Linear(8, 8), nn.Linear(8, 8)))
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(4, 8))
    assert len(traces) == 1


class Annealed(nn.Sequential):
    temperature, step = 1.0, 0

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_value_that_keeps_changing_stops_being_captured(monkeypatch):
    captures = counted(monkeypatch, fxsplit.frontend.dispatch, "capture")
    model, reference = balanced(Annealed(nn.Linear(8, 8), nn.Linear(8, 8)))
    for step in range(40):
        model.temperature = reference.temperature = 1 + step / 10
        assert_same_step(model, reference, torch.randn(4, 8))
    assert len(captures) < 20
    assert report(model)["mode"] == "eager"


def test_an_attribute_that_forward_does_not_read_is_not_guarded(monkeypatch):
    captures = counted(monkeypatch, fxsplit.frontend.dispatch, "capture")
    model, _ = balanced(Annealed(nn.Linear(8, 8), nn.Linear(8, 8)))
    for model.step in range(3):
        model(torch.randn(4, 8))
    assert not captures


def test_a_second_trace_finds_what_no_guard_can(monkeypatch):
    """What a trusted library keeps in an object written in C is not guarded."""

    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * library.scale()

    library = types.ModuleType("einops.hidden")
    exec("import array\nSCALES = array.array('d', [1])\ndef scale(): return SCALES[0]", vars(library))
    model, reference = balanced(Scaled(nn.Linear(8, 8), nn.Linear(8, 8)))
    x = torch.randn(4, 8)
    monkeypatch.setattr(program_cache, "RECHECK_PATIENCE", 0)
    for _ in range(program_cache.RECHECK_CALLS + 1):
        model(x)
    assert report(model)["mode"] == "graph"
    library.SCALES[0] = 3
    with pytest.warns(UserWarning, match=r"traced again, it differs at mul .*test_program_cache.py"):
        for _ in range(program_cache.RECHECK_CALLS):
            model(x)
    library.SCALES[0] = 5
    assert_same_step(model, reference, x)
    assert report(model)["mode"] == "eager"
