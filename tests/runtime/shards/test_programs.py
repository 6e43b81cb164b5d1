"""Programs around a sharded model see what they would see around the unsplit one."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests.support import THREE, TWO, WORKERS, assert_close, assert_same_state, assert_same_step, report, split


def normed(depth=2, width=6):
    blocks = [
        (nn.Conv2d(width if n else 3, width, 3, padding=1), nn.BatchNorm2d(width), nn.SiLU()) for n in range(depth)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head)


def sharded(model, devices=THREE, **options):
    return split(model, devices, shard=True, **options)


@pytest.mark.parametrize("devices", [THREE, WORKERS, ["sim:0", "cpu"]], ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_trains_on_batches_of_any_size(devices, recompute):
    model, reference = sharded(normed(), devices, recompute=recompute)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for rows in (12, 2, 5):
        assert_same_step(model, reference, torch.randn(rows, 3, 6, 5) + torch.arange(rows).view(-1, 1, 1, 1))
        assert report(model)["sharded"] == "samples"
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert_same_step(model.eval(), reference.eval(), torch.randn(1, 3, 6, 5))


def test_statistics_stay_accurate_far_from_zero():
    model, reference = sharded(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)))
    assert_same_step(model, reference, 300 + torch.randn(50, 8))
    assert report(model)["sharded"] == "samples"


def test_batch_norm_under_autocast_keeps_its_statistics_in_single_precision():
    model, reference = sharded(normed(depth=1))
    x = torch.randn(6, 3, 8, 8, device="sim:0")
    with torch.autocast("sim", torch.bfloat16):
        got, want = model(x), reference.to("sim:0")(x)
    assert_close(got, want, tolerance=0.02)
    assert_close(model[1].running_var, reference[1].running_var, tolerance=1e-5)
    got.sum().backward(), want.sum().backward()
    assert_close(model[0].weight.grad, reference[0].weight.grad, tolerance=0.05)


@pytest.mark.parametrize("shape", [(5, 3, 6, 6), (1, 3, 12, 6)])
def test_a_gradient_penalty_after_two_calls_updates_the_statistics_once_for_each(shape):
    model, reference = sharded(normed().double())
    real, fake = torch.randn(2, *shape).double()
    for each in (model, reference):
        x = fake.clone().requires_grad_()
        score, other = each(x).square().sum(), each(real).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (slope.square().sum() + score + other).backward()
    assert report(model)["sharded"]
    assert_same_state(model, reference)


def test_group_norm_has_second_derivatives_and_keeps_only_its_input():
    model, reference = sharded(nn.Sequential(nn.Conv2d(1, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 1, 1)).double(), TWO)
    image = torch.randn(1, 1, 128, 32).double()
    for each in (model, reference):
        x = image.clone().requires_grad_()
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_state(model, reference)
    before = torch.accelerator.memory_allocated(1)
    result = model(image)
    assert result.requires_grad
    # Half of the norm's input, and half of the last layer's.
    assert torch.accelerator.memory_allocated(1) - before == pytest.approx(8 * image.nbytes, rel=0.3)


class Conditioned(nn.Conv2d):
    def forward(self, x):
        features = super().forward(x)
        return F.group_norm(features, 2, features.mean((0, 1, 3)))


def test_a_norms_weight_may_be_divided_too():
    model, reference = sharded(Conditioned(3, 12, 1))
    assert_same_step(model, reference, torch.randn(1, 3, 12, 5))
    assert report(model)["sharded"] == "rows"


class Featured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.unused = normed()[:3], normed()[3:], nn.Conv2d(6, 2, 1)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), features, features[:, :2], self.unused(features)


def test_a_returned_feature_has_its_whole_gradient_and_an_unused_head_has_none():
    model, reference = sharded(Featured())
    x, found = torch.randn(6, 3, 6, 6), []
    for each in (model, reference):
        logits, features, view, _ = each(x)
        found.append(torch.autograd.grad(logits.square().sum(), features, retain_graph=True)[0])
        (logits.sum() + view.square().sum()).backward()
    assert report(model)["sharded"] == "samples"
    assert_close(*found)
    assert_same_state(model, reference)


def test_state_that_forward_reads_and_updates_stays_right():
    layers = [nn.utils.spectral_norm(nn.Conv2d(3, 3, 3, padding=1)) for _ in range(2)]
    shared = nn.BatchNorm2d(3)
    model, reference = sharded(nn.Sequential(layers[0], shared, nn.Tanh(), layers[1], shared))
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(4, 3, 5, 5))


def test_a_checkpoint_around_the_model_repeats_its_dropout():
    model, _ = sharded(nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout()), TWO)
    for reentrant in (True, False, True):
        result = checkpoint(model, torch.randn(6, 8, requires_grad=True), use_reentrant=reentrant)
        model.zero_grad(), result.sum().backward()
        assert_close(model[2].bias.grad, 2.0 * (result != 0).sum(0))


@pytest.mark.parametrize("devices", [THREE, WORKERS], ids=str)
def test_dropout_differs_between_samples_and_is_the_same_for_a_channels_rows(devices):
    model, _ = sharded(nn.Sequential(nn.Linear(8, 256), nn.Dropout()), devices)
    assert len((model(torch.ones(12, 8)) == 0).unique(dim=0)) == 12
    model, _ = sharded(nn.Sequential(nn.Conv2d(3, 64, 3), nn.Dropout2d(), nn.Tanh()), devices)
    assert set((model(torch.randn(1, 3, 24, 8)) == 0).float().mean((0, 2, 3)).tolist()) == {0, 1}
    assert report(model)["sharded"] == "rows"


def test_a_weight_may_change_as_soon_as_the_call_returns():
    model, reference = sharded(normed().eval())
    with torch.no_grad():
        for _ in range(3):
            x = torch.randn(6, 3, 6, 6)
            got, want = model(x.to("sim:0")), reference(x)
            for weight in (*model.parameters(), *reference.parameters()):
                weight.mul_(0.9)
            assert_close(got, want)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_one_padded_sequence_is_divided_along_its_tokens(checkpointing):
    size = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **size)
    model = transformers.BertForMaskedLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model, reference = sharded(model)
    for length in (24, 17, 2):
        ids, mask = torch.randint(50, (1, length)), (torch.arange(length) < length * 0.7).long()[None]
        assert_same_step(model, reference, input_ids=ids, labels=ids, attention_mask=mask)
        assert report(model)["sharded"] == "tokens"


class Rotating(nn.Module):
    """Joins two sequences, and fills a blank tensor in place, as diffusion transformers do."""

    def __init__(self):
        super().__init__()
        self.text, self.image, self.qkv = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 24)

    def forward(self, text, image):
        x = torch.cat([self.text(text), self.image(image)], 1)
        query, key, value = self.qkv(x)[:, None].chunk(3, -1)
        rotated = torch.empty_like(key, memory_format=torch.contiguous_format)
        rotated[..., 0::2], rotated[..., 1::2] = -key[..., 1::2], key[..., 0::2]
        mixed = F.scaled_dot_product_attention(query, rotated, value)[:, 0]
        return self.image(mixed.split([text.shape[1], image.shape[1]], 1)[1])


def test_joined_sequences_and_writes_in_place_stay_divided():
    model, reference = sharded(Rotating())
    assert_same_step(model, reference, torch.randn(1, 5, 8), torch.randn(1, 19, 8))
    with torch.no_grad():
        plan = fxsplit.plan(
            reference, example_args=(torch.randn(1, 5, 8), torch.randn(1, 19, 8)), devices=TWO, shard=True
        )
    counts = {each["kind"]: each["count"] for each in report(plan)["exchanges"]}
    assert counts["gathers"] == len(["keys", "values", "result"])


class Filling(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(8, 8)

    def forward(self, x):
        inner, returned = x.new_zeros(x.shape), x.new_zeros(x.shape)
        inner[:, ::2] = self.a(x)
        returned[:, 1::2] = self.b(x)
        return self.c(inner), returned


def test_a_gradient_passes_through_a_tensor_that_was_filled_in_place():
    assert_same_step(*sharded(Filling()), torch.randn(6, 8))


def test_a_sharded_model_is_saved_with_its_shards(tmp_path):
    model, reference = sharded(normed())
    x = torch.randn(6, 3, 6, 6)
    fxsplit.plan(model := fxsplit.restore(model, "cpu"), example_args=(x,), devices=THREE, shard=True).save(
        tmp_path / "a"
    )
    fxsplit.compile(model, plan=tmp_path / "a")
    torch.save(model, file := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_step(each, copy.deepcopy(reference), x)
        assert report(each)["sharded"] == "samples"


def test_a_checkpoint_around_the_model_runs_it_again():
    model, reference = sharded(normed(), TWO)
    x = torch.randn(6, 3, 8, 8)
    for each in (model, reference):
        checkpoint(each, x, use_reentrant=False).square().sum().backward()
    assert_same_state(model, reference)
    assert model[1].num_batches_tracked == 2


class Storing(nn.Linear):
    def forward(self, x):
        self.stored = super().forward(x)
        return self.stored


def test_a_module_that_stores_a_result_is_freed():
    model, _ = sharded(nn.Sequential(Storing(8, 8), nn.Linear(8, 8)))
    model(torch.randn(6, 8)).sum().backward()
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None
