import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import zoo
from tests.support import THREE, TWO, assert_close, assert_same_step, devices_of, report, split


@pytest.mark.parametrize("name", ["DataDependent", "UNet", "mixtral", "transformer"])
def test_the_models_own_python_runs_across_devices(name):
    build, make_inputs, _ = zoo.MODELS[name]
    model, reference = split(build(), THREE, mode="eager")
    for rows in (4, 3):
        args, kwargs = make_inputs(rows, 0)
        assert_same_step(model, reference, *args, **kwargs)
    assert len(devices_of(model)) > 1


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def forward(self, rows):
        hidden = self.inner(nn.utils.rnn.pad_sequence(rows, batch_first=True))
        self.spread = hidden.std()
        return hidden if hidden.sum() > 0 else -hidden


def test_inside_an_eager_model_the_largest_capturable_part_is_pipelined():
    model, reference = split(Outer(), split_at=["inner.2"], microbatches=2)
    assert_same_step(model, reference, [torch.randn(length, 8) for length in (3, 1, 2)])
    assert (report(model)["mode"], report(model)["microbatches"]) == ("eager", 2)
    assert model.spread.device.type == "cpu"
    assert_close(model.spread, reference.spread)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def test_lengths_of_packed_sequences_stay_on_the_host():
    model, reference = split(Packed(), THREE, split_at=["rnn", "head"])
    assert_same_step(model, reference, torch.randint(9, (3, 5)), torch.tensor([2, 5, 3]))
    assert devices_of(model) == set(THREE)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)

    def block(self, x):
        return nn.functional.dropout(self.second(self.first(x)), 0.5) + x

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_span_devices_and_keeps_its_dropout_masks(reentrant):
    model = fxsplit.compile(Checkpointed(reentrant), devices=TWO, split_at=["second"], mode="eager")
    x = torch.randn(4, 32, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_close((x.grad * x).sum(1), y.sum(1), floor=1e-5)
