"""Micro-batches change the speed and nothing else."""

import copy
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from fxsplit._compat import torch_private
from fxsplit.runtime.interpreter import Interpreter
from fxsplit.runtime.recompute import recompute
from tests import simdev, zoo
from tests.device_memory import live_bytes
from tests.support import (
    THREE,
    TWO,
    WORKERS,
    assert_close,
    assert_same_state,
    assert_same_step,
    balanced,
    report,
    split,
)

everywhere = pytest.mark.parametrize(
    "devices", [TWO, WORKERS, ["cpu", "sim:0"]], ids=["accelerators", "workers", "mixed"]
)


def mlp(*middle, width=16):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), *middle, nn.Linear(width, width), nn.Tanh())


def pipelined(devices, *middle, **options):
    return split(mlp(*middle), devices, split_at=[-2], microbatches=3, **options)


@pytest.mark.filterwarnings("ignore:.*mix samples")
@pytest.mark.parametrize("name", ["vgg11", "vit", "bert_classifier", "gpt2", "t5", "clip", "UNet", "TiedLSTM"])
def test_real_models_match_with_uneven_and_tiny_batches(name):
    build, make_inputs, _ = zoo.MODELS[name]
    model, reference = balanced(build(), THREE, microbatches=3, mode="graph")
    for rows in (5, 2):
        args, kwargs = make_inputs(rows, 0)
        assert_same_step(model, reference, *args, device="sim:0", **kwargs)
        assert report(model)["microbatches"] == (3 if name in ("gpt2", "clip") else min(3, rows))


@pytest.mark.filterwarnings("error:.*mix samples")
@pytest.mark.parametrize("depth", [2, 5])
def test_the_batch_may_be_the_second_dimension(depth):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0) for _ in range(depth)]
    model, reference = split(nn.Sequential(*layers), split_at=[1], microbatches=3)
    assert_same_step(model, reference, torch.randn(6, 6, 16))
    assert fxsplit.explain(model).to_dict()["microbatches"] == 3
    assert "kept apart" not in " ".join(report(model)["reasons"])


def test_a_tensor_goes_once_to_each_device_and_skips_go_straight():
    class Skips(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = nn.Linear(8, 64), nn.Linear(64, 1), nn.Linear(1, 64), nn.Linear(64, 1)

        def forward(self, x):
            skip = self.a(x)
            return self.d(self.c(self.b(skip)) * skip + skip)

    for count in (1, 2):
        model, _ = split(Skips(), THREE, split_at=["b", "c"], microbatches=count)
        x = torch.randn(4, 8, device="sim:0")
        model(x)
        before = [simdev.usage(index).bytes_received for index in range(3)]
        model(x)
        received = [simdev.usage(index).bytes_received - size for index, size in enumerate(before)]
        assert received == [4 * 4, 4 * 64 * 4, 4 * 64 * 4 + 4 * 4]


@everywhere
def test_gradients_accumulate_and_hooks_fire_once(devices):
    model, reference = pipelined(devices)
    seen = {model: [], reference: []}
    for each, log in seen.items():
        each[0].weight.register_hook(lambda gradient, log=log: log.append(gradient.cpu().clone()))
        each[0].bias.register_post_accumulate_grad_hook(lambda bias, log=log: log.append(bias.grad.cpu().clone()))
    for _ in range(3):
        assert_same_step(model, reference, torch.randn(7, 16))
    for ours, theirs in zip(*(sorted(log, key=torch.Tensor.dim) for log in seen.values()), strict=True):
        assert_close(ours, theirs)


@everywhere
def test_autograd_grad_retained_graphs_and_double_backward(devices):
    x, results = torch.randn(7, 16, requires_grad=True), []
    for each in pipelined(devices):
        each(x).sum().backward()
        loss = each(x).square().sum() + each(2 * x).sum()
        first = torch.autograd.grad(loss, [x, each[0].weight], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        results.append([*first, *(parameter.grad for parameter in each.parameters())])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_accumulating_holds_no_second_copy_of_the_gradients():
    model, _ = split(nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))), split_at=[8], microbatches=2)
    x = torch.randn(2, 128)
    model(x).sum().backward()
    held = live_bytes(0)
    torch.accelerator.reset_peak_memory_stats(0)
    model(x).sum().backward()
    assert torch.accelerator.max_memory_allocated(0) - held < 3 * model[0].weight.nbytes


@pytest.mark.parametrize("keep", [lambda flat: flat.view(16, 16), lambda flat: flat], ids=["view", "itself"])
def test_a_gradient_that_the_user_holds_is_added_to_in_place(keep):
    model, reference = pipelined(WORKERS)
    buffer = torch.zeros(16, 16)
    model[0].weight.grad = keep(buffer)
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(6, 16))
    assert_close(buffer, reference[0].weight.grad)


class Features(nn.Module):
    def __init__(self, detached):
        super().__init__()
        self.body, self.head, self.detached = nn.Linear(16, 16), nn.Linear(16, 16), detached

    def forward(self, x):
        features = self.body(x)
        return features, self.head(features.detach() if self.detached else features)


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_independent_results_have_a_backward_each_and_may_be_hooked(mode):
    model, reference = split(Features(detached=True), split_at=["head"], microbatches=2, mode=mode)
    x = torch.randn(4, 16)
    for each in (model, reference):
        features, scores = each(x)
        features.register_hook(torch.neg)
        scores.square().sum().backward()
        features.square().sum().backward()
    assert_same_state(model, reference)


def test_a_vectorized_jacobian_matches():
    x = torch.randn(3, 16)
    assert_close(*(torch.autograd.functional.jacobian(each, x, vectorize=True) for each in pipelined(WORKERS)))


def test_a_second_backward_without_retaining_raises():
    loss = pipelined(TWO)[0](torch.randn(6, 16))[0, 0].clone()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@everywhere
@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=["kept", "recomputed"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_the_dropout_masks_of_forward(devices, options, create_graph):
    if create_graph and "cpu" in devices:
        pytest.skip("the simulated device would share its generator with the CPU's thread")
    layers = [nn.Linear(32, 32, bias=False), nn.Dropout(0.5), nn.Linear(32, 32, bias=False), nn.Dropout(0.5)]
    model, _ = split(nn.Sequential(*layers), devices, split_at=[2], microbatches=4, **options)
    x = torch.ones(8, 32, requires_grad=True)
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=create_graph)
    # With fixed masks the model is linear, so each row's result is its gradient times its input.
    assert_close((slope * x).sum(1), y.sum(1), floor=1e-5)
    assert len(y.unique(dim=0)) == 8


def test_workers_repeat_their_draws_for_a_seed():
    model, _ = split(mlp(nn.Dropout(0.5), nn.Linear(16, 16), nn.Dropout(0.5)), WORKERS, split_at=[3], microbatches=4)
    x, results = torch.randn(8, 16), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(model(x))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_an_error_in_a_recomputed_region_leaves_no_hooks_on_the_thread():
    region = torch.fx.symbolic_trace(nn.Embedding(2, 2))
    with pytest.raises(IndexError) as held:
        recompute(region, [], [], torch.tensor([2]))
    assert held.value.__traceback__
    assert torch_private.saved_tensor_hooks() is None


def test_recomputing_updates_batch_norm_once():
    model, reference = split(
        mlp(nn.BatchNorm1d(16), nn.Linear(16, 16), nn.BatchNorm1d(16)), split_at=[3], recompute=True
    )
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(8, 16))


@everywhere
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_pipelined(devices, mode):
    model, reference = pipelined(devices)
    with mode():
        assert_same_step(model, reference, torch.randn(7, 16))
    assert report(model)["microbatches"] == 3
    assert_same_step(model, reference, torch.randn(7, 16))


@pytest.mark.parametrize(("devices", "home"), [(TWO, "sim:0"), (WORKERS, "cpu")])
def test_autocast_gives_the_unsplit_dtypes_and_values(devices, home):
    model, reference = balanced(zoo.llama(), devices, microbatches=2, mode="graph")
    batch = {name: value.to(home) for name, value in zoo.labelled(4, 0)[1].items()}
    with torch.autocast(torch.device(home).type, torch.bfloat16):
        got, want = model(**batch), reference.to(home)(**batch)
    got.loss.backward(), want.loss.backward()
    assert_close(got.logits, want.logits, tolerance=1e-2)
    assert_close(got.loss, want.loss)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance=3e-2)


def test_a_compiled_model_can_be_checkpointed_whole():
    model, reference = pipelined(TWO)
    x = torch.randn(6, 16)
    for each in (model, reference):
        checkpoint(each, x, use_reentrant=False).square().sum().backward()
    assert_same_state(model, reference)


@everywhere
def test_an_error_in_a_stage_reaches_the_caller_and_the_next_step_works(devices):
    model, reference = split(nn.Sequential(nn.Embedding(9, 16), *mlp()), devices, split_at=[3], microbatches=4)
    good = torch.randint(9, (8, 3))
    assert_same_step(model, reference, good)
    with pytest.raises(IndexError):
        model(good.index_fill(0, torch.tensor([5]), 99))
    assert all("index out of range" in hazard for hazard in simdev.hazards())
    loss = model(good).sum()
    with torch.no_grad():
        model[3].weight.add_(0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    model.zero_grad(), reference.zero_grad()
    assert_same_step(model, reference, good)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_stops_the_workers_and_the_next_step_works(monkeypatch):
    model, reference = pipelined(WORKERS)
    forward, ran = Interpreter._forward, []

    def interrupted(step, action):
        ran.append(action)
        if len(ran) == 1:
            # It goes to this thread, so it does not end the wait that the main thread is in by now.
            time.sleep(0.1)
            signal.raise_signal(signal.SIGINT)
            deadline = time.monotonic() + 30
            while not step._board.abandoned and time.monotonic() < deadline:
                time.sleep(0.01)
        forward(step, action)

    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "_forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model(torch.randn(6, 16))
    assert len(ran) < 6
    assert_same_step(model, reference, torch.randn(6, 16))


LOSSES = {
    "ignored labels": F.cross_entropy,
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "two terms": lambda scores, target: F.cross_entropy(scores, target) / 2 + 0.1 * scores.square().mean(),
    "not a sum": lambda scores, target: F.cross_entropy(scores, target).sqrt(),
    "across samples": lambda scores, target: (scores @ scores.T).logsumexp(1).mean(),
    "divisor from the model": lambda scores, target: scores.square().sum() / (scores > 0).sum(),
    "data dependent": lambda scores, target: scores[target >= 0].square().mean(),
}


@pytest.mark.filterwarnings("ignore:.*mix samples")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("devices", [TWO, WORKERS])
def test_train_step_equals_the_plain_loop(name, devices):
    model, reference = pipelined(devices)
    for rows in (7, 7, 5):
        x, target = torch.randn(rows, 16), torch.randint(16, (rows,)).index_fill(0, torch.tensor([0, 1]), -100)
        want = LOSSES[name](reference(x), target)
        want.backward()
        assert_close(fxsplit.train_step(model, x, target=target, loss_fn=LOSSES[name]), want)
        assert_same_state(model, reference)


def test_train_step_runs_what_wraps_a_compiled_model():
    model, reference = (nn.Sequential(each, nn.Softmax(-1)) for each in pipelined(TWO))
    x, target = torch.randn(2, 6, 16)
    want = F.mse_loss(reference(x), target)
    want.backward()
    assert_close(fxsplit.train_step(model, x, target=target, loss_fn=F.mse_loss), want)
    assert_same_state(model, reference)


def test_train_step_takes_the_models_own_loss():
    model, reference = balanced(zoo.gpt2(), microbatches=2)
    batch = zoo.labelled(4, 0)[1]
    want = reference(**batch).loss
    want.backward()
    assert_close(fxsplit.train_step(model, **batch), want)
    assert_same_state(model, reference)


def test_train_step_memory_does_not_grow_with_the_number_of_microbatches():
    start = nn.Sequential(*(mlp(width=64) for _ in range(8)))

    def peak(count):
        x, target = torch.randn(128 * count, 64), torch.randint(64, (128 * count,))
        model = fxsplit.compile(copy.deepcopy(start), devices=TWO, split_at=[4], microbatches=count)
        fxsplit.train_step(model, x, target=target, loss_fn=F.cross_entropy)
        held = live_bytes(0)
        torch.accelerator.reset_peak_memory_stats(0)
        fxsplit.train_step(model, x, target=target, loss_fn=F.cross_entropy)
        return torch.accelerator.max_memory_allocated(0) - held - x.nbytes

    assert peak(32) <= 1.2 * peak(8)
