"""Tensors that forward leaves on a module."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from fxsplit.frontend.split import split_of
from fxsplit.trees import flatten, tensors_in
from tests.support import assert_close, assert_same_state, count_traces, report, split

pytestmark = pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")


class Keeper(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.body, self.kept, self.table, self.rows, self.record = body, None, {}, [], types.SimpleNamespace()

    def forward(self, x):
        early = self.first(x)
        late = self.second(early)
        extra = self.body(self, early, late)
        return self.third(late if extra is None else late + extra)

    def state(self):
        return self.kept, self.table, self.rows, self.record


def attribute(self, early, late):
    self.kept = early.square().mean()


def read_later(self, early, late):
    self.kept = early.sin()
    return self.kept * 2


def rebuilt(self, early, late):
    self.kept = {"rows": [], "count": len(late)}
    for each in (early, late):
        self.kept["rows"].append((each, each.mean()))


def distribution(self, early, late):
    self.kept = torch.distributions.Normal(early, late.exp(), validate_args=False)


def written_afterwards(self, early, late):
    self.kept = late[:, :4]
    late.relu_()


def refilled(self, early, late):
    self.rows.clear()
    self.rows += early.sum(), late


def overwritten_items(self, early, late):
    self.table["early"], self.table["count"], self.record.late = (early, early.sum()), 3, late.exp()


def uses_the_last(self, early, late):
    last, self.table["last"] = self.table.get("last", 0), early.detach().mean()
    return last + late


def moves_the_last(self, early, late):
    self.kept, self.table["last"] = self.table.get("last"), early.detach()


def grows(self, early, late):
    self.rows.append(early.detach())


def shares_a_list(self, early, late):
    self.kept = self.table = [early]


def in_a_checkpoint(self, early, late):
    return checkpoint(lambda x: attribute(self, x, x) or x.sin(), early, use_reentrant=True)


def assert_same_calls(model, reference, count):
    for _ in range(count):
        x = torch.randn(4, 8)
        outputs = model(x.to("sim:0")), reference(x)
        (got, structure), (want, wanted) = flatten(model.state()), flatten(reference.state())
        assert structure == wanted
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs) if torch.is_tensor(theirs) else None
            assert ours.requires_grad == theirs.requires_grad if torch.is_tensor(theirs) else ours == theirs
        for output, leaves in zip(outputs, (got, want), strict=True):
            sum(each.to(output.device).square().sum() for each in [output, *tensors_in(leaves)]).backward()
        assert_same_state(model, reference)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    "body", [attribute, read_later, rebuilt, distribution, written_afterwards, refilled, overwritten_items]
)
def test_a_stored_tensor_is_a_result_of_the_graph(body, microbatches, monkeypatch):
    model, reference = split(Keeper(body), split_at=["second"], microbatches=microbatches, mode="graph")
    assert_same_calls(model, reference, 2 if body in (refilled, overwritten_items) else 1)
    traces, earlier = count_traces(monkeypatch), [weakref.ref(each) for each in tensors_in(model.state())]
    assert_same_calls(model, reference, 4)
    gc.collect()
    assert not traces
    assert {str(each.device) for each in tensors_in(model.state())} == {"sim:0"}
    assert not any(each() is not None for each in earlier)


@pytest.mark.parametrize("body", [uses_the_last, moves_the_last, grows, shares_a_list, in_a_checkpoint])
def test_a_stored_tensor_that_a_graph_could_not_keep_up_runs_eagerly(body):
    model, reference = split(Keeper(body), split_at=["second"])
    assert_same_calls(model, reference, 6)
    assert report(model)["mode"] == "eager"


def test_train_step_stores_too():
    model, reference = split(Keeper(attribute), split_at=["second"], microbatches=2, mode="graph")
    x = torch.randn(4, 8)
    fxsplit.train_step(model, x, loss_fn=torch.sum)
    reference(x).sum().backward()
    assert_close(model.kept, reference.kept)
    assert_same_state(model, reference)


def test_weights_stay_while_a_stored_tensor_waits_for_backward():
    model, _ = split(Keeper(attribute), split_at=["second"], mode="graph")
    model(torch.randn(4, 8))
    assert split_of(model).account.pending
    model.kept.backward()
    assert not split_of(model).account.pending
