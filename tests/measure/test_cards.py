"""Cards from the catalogue are costed with the kernels that CUDA runs, not the CPU's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import flop_registry

import fxsplit
from tests import simdev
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


@pytest.mark.parametrize(
    ("card", "dtype", "is_fused"),
    [("a100", torch.bfloat16, True), ("t4", torch.float16, torch.__version__ >= "2.14"), ("t4", torch.bfloat16, False)],
)
def test_grouped_heads_are_fused_where_cuda_can_and_cost_as_much_as_their_queries(card, dtype, is_fused):
    def build():
        return Applying(lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True))

    summary, pairs = planned(build, 4, 8, 2048, 64, card=card, dtype=dtype), 4 * 8 * 2048 * 2048
    assert (summary["devices"][0]["memory_bytes"]["activations"] < pairs) == is_fused
    assert summary["stages"][0]["flops"] == (14 if is_fused else 12) * pairs * 64


class Experts(nn.Module):
    def __init__(self, count, width=1024):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, width, width))

    def forward(self, x):
        ends = torch.arange(1, len(self.weight) + 1, device=x.device) * len(x) // len(self.weight)
        return F.grouped_mm(x, self.weight, offs=ends.int())


@torch.no_grad()
def test_a_few_rows_for_each_expert_take_as_long_as_reading_all_experts():
    summary = planned(lambda: Experts(64), 128, 1024, dtype=torch.bfloat16)
    assert summary["stages"][0]["flops"] == 2 * 128 * 1024**2
    assert summary["step_time_s"] > 64 * 2 * MIB / 2.1e12


@torch.no_grad()
def test_experts_are_timed_on_all_their_weights():
    def time_s(count):
        model, x = Experts(count, 256), torch.zeros(32, 256)
        return report(fxsplit.plan(model, devices="sim:0", example_args=(x,)))["step_time_s"]

    simdev.set_device(0, slowdown=20)
    assert time_s(16) > 3 * time_s(1)


def test_an_op_that_fails_on_fake_tensors_is_not_free(monkeypatch):
    monkeypatch.setitem(flop_registry, torch.ops.aten.mm, lambda *_, **__: 1 / 0)
    summary = planned(lambda: nn.Linear(520, 520, bias=False), 520, 520)
    assert summary["stages"][0]["flops"] >= 2 * 2 * 520**3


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
