"""A split model's results, and the state that it reads, behave as they do unsplit."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import fxsplit
from fxsplit.runtime.pipeline_backward import PipelineBackward
from tests import zoo
from tests.support import TWO, assert_close, assert_same_state, report, split

every_way = pytest.mark.parametrize(
    "options", [{"microbatches": 1}, {"microbatches": 2}, {"mode": "eager"}], ids=["whole", "pipelined", "eager"]
)


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))
        self.finish = finish

    def forward(self, x):
        return self.finish(self, x, self.b(self.a(x).tanh()).tanh())


def both(finish, **options):
    model, reference = split(Net(finish), split_at=["b"], **options)
    return model, reference.to("sim:0")


def batch():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(1)).to("sim:0")


@pytest.mark.parametrize(
    ("rows", "options"), [(4, {"microbatches": 2}), (1, {"microbatches": 3}), (2, {"mode": "eager"})]
)
def test_the_hidden_states_of_a_language_model_get_their_whole_gradients(rows, options):
    model, reference = split(zoo.llama(), split_at=["model.layers.1"], **options)
    inputs, seen = zoo.labelled(rows, 0)[1], []
    for each in (model, reference):
        output = each(**inputs, output_hidden_states=True, use_cache=False)
        for tensor in (output.logits, *output.hidden_states):
            tensor.retain_grad()
        output.loss.backward()
        seen.append([tensor.grad for tensor in (output.logits, *output.hidden_states)])
    assert report(model)["microbatches"] == options.get("microbatches", 1)
    for ours, theirs in zip(*seen, strict=True):
        assert_close(ours, theirs)
    assert_same_state(model, reference)


@every_way
def test_backward_may_stop_at_the_features_and_go_on_later(options):
    models = both(lambda self, x, h: (h, self.c(h)), **options)
    for each in models:
        features, scores = each(batch())
        features.backward(torch.autograd.grad(scores.square().sum(), features))
    assert_same_state(*models)


def test_a_gate_may_run_before_another_result_has_its_gradient(monkeypatch):
    model, reference = both(lambda self, x, h: (self.c(h), self.d(h)), microbatches=2)
    has_run, give = threading.Event(), PipelineBackward.give_gradients
    monkeypatch.setattr(PipelineBackward, "give_gradients", lambda *args: (give(*args), has_run.set())[0])
    for each in (model, reference):
        each.c.weight.register_hook(torch.neg)
        first, second = each(batch())
        # Another device's thread holds the second gradient back.
        (second := second.to("sim:2")).register_hook(lambda gradient: gradient * has_run.wait(30))
        torch.autograd.backward([first.square().sum(), second.square().sum()])
    assert_same_state(model, reference)


@every_way
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_result_reaches_all_that_shares_its_memory(options, mode):
    def finish(self, x, h):
        y = self.c(h)
        return h, h.T, y[:, :5], y[:, 3:], x[:, 1:]

    seen = []
    for each in both(finish, **options):
        with mode():
            results = each(x := batch())
            for index in (1, 2, 4):
                results[index].mul_(2)
        seen.append([x, *results])
    for ours, theirs in zip(*seen, strict=True):
        assert_close(ours, theirs)


@every_way
def test_a_detached_result_comes_back_with_the_one_whose_memory_it_shares(options):
    seen = [each(batch()) for each in both(lambda self, x, h: (h.detach(), h, self.c(h)), **options)]
    for detached, features, _ in seen:
        assert detached.is_set_to(features)
        assert (detached.device, detached.requires_grad) == (torch.device("sim:0"), False)


def test_a_state_in_a_plain_attribute_is_the_tensor_that_the_caller_gets():
    def finish(self, x, h):
        self.state = h + getattr(self, "state", 0)
        return self.state

    with torch.no_grad():
        assert_close(*(each(each(batch()).zero_()) for each in both(finish)))


@every_way
def test_a_dropped_result_frees_its_graph_without_the_garbage_collector(options):
    model, _ = both(lambda self, x, h: (h, self.c(h)), **options)
    model(batch().requires_grad_() * 2)
    gc.disable()
    try:
        results = model(x := batch().requires_grad_() * 2)
        x.grad_fn.metadata["marker"] = marker = threading.Event()
        weak = weakref.ref(marker)
        del results, x, marker
        assert weak() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_recomputation_uses_the_state_that_forward_read(microbatches):
    reference = Net(lambda self, x, h: (self.c(h) - self.d(x) - self.c.centre - self.c.shift).tanh())
    reference.c.register_buffer("centre", torch.randn(8))
    reference.c.shift = nn.Parameter(torch.randn(8))
    spectral_norm(reference.a), spectral_norm(reference.b), reference.d.requires_grad_(False)
    options = {"devices": TWO, "split_at": ["b"], "microbatches": microbatches, "recompute": True, "mode": "graph"}
    model = fxsplit.compile(copy.deepcopy(reference), **options)
    for each in (model, reference.to("sim:0")):
        loss = each(batch()).sum() - each(2 * batch()).square().sum()
        for tensor in (each.c.centre, each.c.shift, each.d.weight):
            tensor.data.mul_(0.5)
        loss.backward()
    assert_same_state(model, reference)


@every_way
def test_a_write_to_the_copy_of_a_returned_parameter_is_refused_at_the_next_call(options):
    model, reference = both(lambda self, x, h: (self.c(h), self.c.bias[:4]), **options)
    for _ in range(2):
        assert_close(bias := model(batch())[1], reference(batch())[1])
    with torch.no_grad():
        bias.zero_()
    del bias
    with pytest.raises(fxsplit.FxsplitError, match="copy was changed in place"):
        model(batch())
    model(batch())


def test_a_hook_that_is_registered_after_the_call_runs_only_with_a_gradient():
    logs = [], []
    for each, log in zip(both(lambda self, x, h: (self.c(h), self.d(h)), microbatches=2), logs, strict=True):
        first, second = each(batch()), each(batch())
        for name in "cd":
            weight = each.get_submodule(name).weight
            weight.register_hook(lambda gradient, log=log: log.append(tuple(gradient.shape)))
            weight.register_post_accumulate_grad_hook(lambda _, name=name, log=log: log.append(name))
        (first[0] + second[0]).sum().backward(retain_graph=True)
        (first[0] + second[1]).sum().backward()
    assert sorted(map(str, logs[0])) == sorted(map(str, logs[1]))
