"""An ordinary training loop, with part of the model on a host."""

import copy
import functools
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit
from tests.backends.ssh.models import Net, is_remote, placed, spread, train
from tests.support import assert_close, assert_same_state, assert_same_step

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "foreach": functools.partial(torch.optim.AdamW, lr=0.01, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
    "nadam": torch.optim.NAdam,
    "asgd": torch.optim.ASGD,
    "rprop": torch.optim.Rprop,
}


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stock_optimizer_trains_remote_weights(host, name):
    model, reference = placed(host.cpu)
    for each in (model, reference):
        train(each, OPTIMIZERS[name](each.parameters()), steps=2)
    assert is_remote(model.far[0].weight)
    assert_same_state(model, reference)


def test_a_step_moves_neither_weights_nor_optimizer_state(host):
    model, _ = spread(Net(width=8192), host.cpu)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    before = host.relay.bytes
    train(model, optimizer, steps=1, before_step=lambda: fxsplit.clip_grad_norm_(model, 0.1))
    assert host.relay.bytes - before < model.far[2].weight.nbytes / 2


@pytest.mark.parametrize("remote_first", [False, True])
def test_clipping_counts_the_gradients_of_both_machines(host, remote_first):
    pin = {"near": host.cpu, "far": "cpu"} if remote_first else {"near": "cpu", "far": host.cpu}
    reference = Net()
    model = fxsplit.compile(copy.deepcopy(reference), devices=["cpu", host.cpu], pin=pin)
    assert_same_step(model, reference, torch.randn(4, 8))
    norm = fxsplit.clip_grad_norm_(model, 0.01)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.01))
    assert_same_state(model, reference)
    for each in (model, reference):
        nn.utils.clip_grad_value_(each.parameters(), 1e-4)
        each.zero_grad(set_to_none=False)
    assert_same_step(model, reference, torch.randn(4, 8))


def test_a_gradient_scaler_skips_a_step_that_overflows_on_the_host(host):
    model, reference = placed(host.cpu)
    x = torch.randn(4, 8)
    for each in (model, reference):
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for factor in (float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(each(x).square().mean()).backward()
            each.far[0].weight.grad.mul_(factor)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same_state(model, reference)


@pytest.mark.parametrize("in_place", [False, True])
def test_training_resumes_from_a_checkpoint_of_plain_tensors(host, in_place):
    model, reference = placed(host.cpu)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, optimizer, steps=2)
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    assert {type(each) for each in model.far.state_dict().values()} == {torch.Tensor}
    weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()), weights_only=True)

    resumed, _ = placed(host.cpu) if in_place else spread(Net(), host.cpu)
    optimizer = torch.optim.AdamW(resumed.parameters())
    resumed.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(resumed, optimizer, steps=2)
    uninterrupted = torch.optim.AdamW(reference.parameters(), lr=0.01)
    for _ in range(2):
        train(reference, uninterrupted, steps=2)
    assert is_remote(optimizer.state[resumed.far[0].weight]["exp_avg"])
    assert_same_state(resumed, reference)


def test_a_whole_model_can_be_copied_and_pickled(host):
    model, reference = placed(host.cpu)
    for twin in (copy.deepcopy(model), saved_and_loaded(model, weights_only=False)):
        assert_same_step(twin, copy.deepcopy(reference), torch.randn(4, 8))
        assert is_remote(twin.far[0].weight)
    assert model.far[0].weight.grad is None


def test_restore_brings_back_weights_gradients_and_state(host):
    model, reference = placed(host.cpu)
    weight, optimizers = model.far[0].weight, [torch.optim.Adam(each.parameters()) for each in (model, reference)]
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        train(each, optimizer, steps=1)
    assert_same_step(model, reference, torch.randn(4, 8))
    fxsplit.restore(model)
    assert model.far[0].weight is weight
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        train(each, optimizer, steps=1)
    assert_same_state(model, reference)


def test_changes_to_a_remote_parameter_reach_the_host(host):
    model, reference = placed(host.cpu)
    values = torch.randn(4, 16)
    for each in (model, reference):
        with torch.no_grad():
            each.far[0].weight[2:5] *= 3
            nn.init.constant_(each.far[0].bias, 0.5)
        each.far[2].weight.data = values.clone()
        each.far[2].bias.data.add_(values[:, 0])
        each.double()
    assert is_remote(model.far[2].weight)
    assert model.far[2].weight.tolist() == values.tolist()
    assert_same_step(model, reference, torch.randn(4, 8, dtype=torch.float64))


def test_a_write_to_a_state_dict_reaches_the_weights_or_raises(host):
    model, reference = placed(host.cpu)
    x = torch.randn(4, 8)
    for each in (model, reference):
        kept = each.state_dict()
        for value in each.state_dict().values():
            value.mul_(0.5).add_(0.1)
        each.state_dict()["far.0.weight"].data.add_(1)
        train(each, torch.optim.SGD(each.parameters(), 0.1), steps=1)
        kept["far.2.weight"].data[0].mul_(2)
    assert_same_step(model, reference, x)
    view = model.state_dict()["far.0.bias"][:2]
    torch.optim.SGD(model.parameters(), 0.1).step()
    view.zero_()
    with pytest.raises(fxsplit.FxsplitError, match="earlier state_dict"):
        model(x)


def test_a_kept_state_dict_follows_training(host, tmp_path):
    found = []
    for each in placed(host.cpu):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        train(each, optimizer, steps=1)
        kept, moments, row = each.state_dict(), optimizer.state_dict()["state"], each.far[0].weight.detach()[0]
        readers = (
            functools.partial(saved_and_loaded, weights_only=True),
            lambda state: safetensors.torch.load(safetensors.torch.save(state)),
            copy.deepcopy,
            lambda state: torch.cat([state["far.0.bias"], state["far.2.bias"]]),
        )
        seen = []
        for read in readers:
            train(each, optimizer, steps=1)
            seen.append(read(kept))
        row.mul_(2)
        each.far[2].bias.detach().add_(kept["far.2.bias"])
        seen += copy.deepcopy([kept, moments])
        if is_remote(row):
            fxsplit.restore(each)
        train(each, optimizer, steps=1)
        found.append([*seen, kept, moments])
    torch.testing.assert_close(*found)


def test_hooks_and_penalties_see_remote_parameters(host):
    model, reference = spread(Net(), host.cpu)
    x = torch.randn(4, 8)
    for each in (model, reference):
        each.far[0].weight.register_hook(lambda gradient: 2 * gradient)
        (each(x).square().mean() + sum(weight.square().sum() for weight in each.parameters())).backward()
    assert_same_state(model, reference)
    assert_close(*(torch.autograd.grad(each(x).sum(), each.far[2].weight)[0] for each in (model, reference)))


def test_train_step_matches_the_plain_step(host):
    model, reference = spread(Net(), host.cpu, microbatches=3)
    x, y = torch.randn(7, 8), torch.randint(4, (7,))
    want = F.cross_entropy(reference(x), y)
    want.backward()
    assert_close(fxsplit.train_step(model, x, target=y, loss_fn=F.cross_entropy), want)
    assert_same_state(model, reference)


def test_lbfgs_is_refused_before_it_changes_anything(host):
    model, reference = spread(Net(), host.cpu)
    x = torch.randn(4, 8)

    def closure():
        loss = model(x).square().mean()
        loss.backward()
        return loss

    with pytest.raises(fxsplit.FxsplitError, match=r"L-BFGS.*only parameters of this machine"):
        torch.optim.LBFGS(model.parameters()).step(closure)
    model.zero_grad()
    assert_same_state(model, reference)


def test_a_second_derivative_is_refused(host):
    model, _ = placed(host.cpu)
    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(fxsplit.FxsplitError, match="create_graph"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


class Featured(Net):
    def forward(self, x):
        features = self.far[0](self.near(x))
        return features, self.far[2](features.tanh())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_returned_feature_gets_the_gradient_of_the_remote_layers_after_it(host, microbatches):
    x, found = torch.randn(4, 8), []
    for each in spread(Featured(), host.cpu, microbatches=microbatches):
        features, scores = each(x)
        found += torch.autograd.grad(scores.square().sum() + features.sum(), features)
    assert_close(*found)
