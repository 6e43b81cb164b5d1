"""What the simulated devices cannot check: streams, pinned memory, per-device generators and the allocator."""

import copy

import pytest
import torch
from torch import nn

import fxsplit
from tests import zoo
from tests.support import assert_close, assert_same_state, assert_same_step, report, split

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[["cpu", "cuda:0"], ["cuda:0", "cpu"], ["cuda:0", "cuda:1"]], ids=",".join)
def devices(request, monkeypatch):
    if "cuda:1" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.mark.parametrize(
    ("build", "cut"), [(zoo.bert_masked_lm, "bert.encoder.layer.1"), (zoo.llama, "model.layers.1")]
)
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_results_match_the_unsplit_model(devices, build, cut, mode):
    model, reference = split(build(), devices, split_at=[cut], microbatches=3, mode=mode)
    for rows, growth in ((8, 0), (5, 2)):
        assert_same_step(model, reference, device="cuda:0", **zoo.labelled(rows, growth)[1])


def test_copies_wait_for_slow_producers_and_their_memory_is_not_reused_early(devices):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024)) for _ in range(6)))
    model, reference = split(layers, devices, split_at=[3], microbatches=8)
    for _ in range(5):
        assert_same_step(model, reference, torch.randn(2048, 1024), device="cuda:0")


def test_train_step_matches_the_plain_loop(devices):
    model, reference = split(zoo.gpt2(), devices, split_at=["transformer.h.1"], microbatches=4)
    batch = zoo.labelled(8, 0)[1]
    want = reference(**batch).loss
    want.backward()
    assert_close(fxsplit.train_step(model, **batch), want)
    assert_same_state(model, reference)


def test_recomputation_repeats_each_devices_dropout(devices):
    layers = [nn.Linear(64, 64, bias=False), nn.Dropout(0.5), nn.Linear(64, 64, bias=False), nn.Dropout(0.5)]
    model, _ = split(nn.Sequential(*layers), devices, split_at=[2], microbatches=4, recompute=True)
    x = torch.ones(8, 64, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_close((x.grad * x).sum(1), y.sum(1), floor=1e-4)


def test_autocast_matches_the_unsplit_model():
    start, batch = zoo.llama(), {name: value.cuda() for name, value in zoo.labelled(4, 0)[1].items()}
    model = fxsplit.compile(copy.deepcopy(start), devices="cuda:0", microbatches=2)
    with torch.autocast("cuda", torch.float16):
        assert_close(model(**batch).logits, start.cuda()(**batch).logits, tolerance=1e-2)


def test_predicted_memory_covers_a_training_step(devices):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(8)))
    x = torch.randn(4096, 1024)
    model = fxsplit.compile(layers, devices=devices, split_at=[4], microbatches=4, example_args=(x,))
    weights = sum(each.nbytes for each in model.parameters() if each.device == torch.device("cuda:0"))
    others = torch.cuda.memory_allocated(0) - weights
    torch.cuda.reset_peak_memory_stats(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    used = torch.cuda.max_memory_allocated(0) - others
    assert 0.9 * used <= report(model)["peak_bytes"]["cuda:0"] <= 1.4 * used
