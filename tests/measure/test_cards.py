"""Cards from the catalogue are costed with the kernels that CUDA runs, not the CPU's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit
from tests.support import report

MIB = 1 << 20


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.shift = function, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.function(x + self.shift)


def planned(build, *shape, card="a100", dtype=torch.float32):
    with torch.device("meta"):
        return report(fxsplit.plan(build().to(dtype), devices=card, example_args=(torch.empty(shape, dtype=dtype),)))


def kept_bytes(*args, **kwargs):
    return planned(*args, **kwargs)["devices"][0]["memory_bytes"]["activations"]


@pytest.mark.parametrize(
    ("card", "dtype", "masked"),
    [("a100", torch.bfloat16, False), ("a100", torch.bfloat16, True), ("titan xp", torch.float32, False)],
)
def test_attention_with_dropout_keeps_no_scores(card, dtype, masked):
    def attend(x):
        mask = torch.ones(2048, 2048, dtype=torch.bool, device=x.device) if masked else None
        return F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1)

    scores_bytes = 4 * 8 * 2048 * 2048 * dtype.itemsize
    assert 0 < kept_bytes(lambda: Applying(attend), 4, 8, 2048, 64, card=card, dtype=dtype) < scores_bytes / 8


def test_grouped_queries_are_fused_only_where_there_is_flash_attention():
    def build():
        return Applying(lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True))

    new, old = (kept_bytes(build, 4, 8, 2048, 64, card=card, dtype=torch.float16) for card in ("a100", "t4"))
    assert old > 8 * new


def test_dropout_keeps_one_byte_for_each_element():
    assert kept_bytes(lambda: Applying(F.dropout), 1024, 1024) == MIB


def test_rms_norm_keeps_only_its_input():
    assert kept_bytes(lambda: Applying(lambda x: F.rms_norm(x, [1024])), 1024, 1024) < 4.1 * MIB


def test_a_recurrent_layer_keeps_its_gates_for_every_step():
    summary = planned(lambda: nn.LSTM(256, 256, num_layers=2), 128, 32, 256)
    states_bytes = 2 * 128 * 32 * 256 * 4
    assert 5 * states_bytes <= summary["devices"][0]["memory_bytes"]["activations"] <= 8 * states_bytes
    assert summary["stages"][0]["flops"] == pytest.approx(3 * 2 * 128 * 32 * 2 * 8 * 256 * 256, rel=0.01)


@torch.no_grad()
def test_inference_counts_no_backward_pass():
    assert planned(lambda: nn.Linear(512, 512), 512, 512)["stages"][0]["flops"] == 2 * 512**3
