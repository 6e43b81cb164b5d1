"""Streamed weights are loaded in the right order from the first call on."""

import pytest
import torch
from torch import nn

import fxsplit
from fxsplit.runtime.streaming.window import LoadWindow
from tests.runtime.streaming.conftest import streaming_everything  # noqa: F401
from tests.runtime.streaming.support import ONE
from tests.support import TWO, split


class OutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), nn.Embedding(9, 16)

    def forward(self, tokens):
        x = self.table(tokens)
        for index in (2, 0, 2, 1):
            x = self.layers[index](x).tanh()
        return x @ self.layers[1].weight.t()


@pytest.mark.usefixtures("streaming_everything")
@pytest.mark.parametrize("is_train_step", [False, True])
@pytest.mark.parametrize(("devices", "options"), [(ONE, {}), (TWO, {"split_at": ["layers.1"], "microbatches": 3})])
def test_a_first_step_reads_the_weights_as_its_schedule_says(monkeypatch, devices, options, is_train_step):
    passes, close = [], LoadWindow.close
    monkeypatch.setattr(LoadWindow, "close", lambda self: (passes.append((self._expected, self.seen)), close(self)))
    model, tokens = split(OutOfOrder(), devices, offload=True, **options)[0], torch.randint(9, (6, 4))
    if is_train_step:
        fxsplit.train_step(model, tokens, loss_fn=torch.mean)
    else:
        model(tokens).mean().backward()
    assert sum(len(seen) for _, seen in passes) >= 11
    names = {each: name for name, each in model.named_parameters()}
    for expected, seen in passes:
        assert list(map(names.get, expected)) == list(map(names.get, seen))
