"""Plans follow the devices, the links and the memory that are really there."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import fxsplit
import fxsplit.measure.links
import fxsplit.measure.timing
from fxsplit.devices.torch_copies import Parcel
from tests import simdev, zoo
from tests.device_memory import cap, live_bytes
from tests.support import THREE, TWO, assert_same_step, devices_of, report, split

MIB = 1 << 20


def mlp(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.GELU()) for a, b in pairwise(widths)))


def slow_down(*factors):
    for index, factor in enumerate(factors):
        simdev.set_device(index, slowdown=factor)


def flops_on(plan, device):
    return sum(stage["flops"] for stage in fxsplit.explain(plan).to_dict()["stages"] if stage["device"] == device)


def test_the_faster_device_gets_more_also_after_speeds_change():
    model, x = mlp(*[128] * 9), torch.randn(1024, 128)
    for speeds in ((20, 60), (60, 20)):
        slow_down(*speeds)
        plan = fxsplit.plan(model, devices=TWO, example_args=(x,), microbatches=8)
        assert 2 < flops_on(plan, TWO[speeds.index(20)]) / flops_on(plan, TWO[speeds.index(60)]) < 5


def test_flops_are_counted_for_depthwise_convolutions_and_attention():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)

        def forward(self, x):
            x = self.depthwise(x)
            return nn.functional.scaled_dot_product_attention(x, x, x)

    plan = fxsplit.plan(Both(), devices="cpu", example_args=(torch.randn(1, 16, 8, 8),))
    elements = 16 * 8 * 8
    assert flops_on(plan, "cpu") == 2 * (2 * elements * 9) + (4 + 10) * elements * 8


def test_timings_are_cached_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path))
    slow_down(30, 30)
    timed, time = [], fxsplit.measure.timing.time_case
    monkeypatch.setattr(fxsplit.measure.timing, "time_case", lambda *args: timed.append(1) or time(*args))

    def ops_timed():
        timed.clear()
        fxsplit.plan(mlp(32, 32, 32), devices=TWO, example_args=(torch.randn(2, 32),))
        return len(timed)

    first = ops_timed()
    assert first > 0 == ops_timed()
    for file in tmp_path.iterdir():
        file.write_text(file.read_text()[:40])
    assert (ops_timed(), ops_timed()) == (first, 0)


def test_a_link_that_damages_copies_is_refused(monkeypatch):
    monkeypatch.setattr(
        fxsplit.measure.links, "send", lambda tensor, device: Parcel(torch.zeros_like(tensor, device=device))
    )
    with pytest.raises(fxsplit.FxsplitError, match="sim:0 to sim:1 arrived damaged"):
        fxsplit.plan(mlp(8, 8, 8), devices=TWO, example_args=(torch.randn(2, 8),))


def train(model, *args, **kwargs):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        result = model(*args, **kwargs)
        getattr(result, "loss", result).sum().backward()
        del result
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("build", "make_inputs", "cut", "options"),
    [
        (zoo.bert_masked_lm, lambda: zoo.labelled(32, 18), "bert.encoder.layer.2", {"microbatches": 4}),
        (zoo.llama_checkpointed, lambda: zoo.labelled(32, 18), "model.layers.2", {"microbatches": 2}),
        (zoo.UNet, lambda: zoo.images(64)(8, 0), "middle", {}),
        (zoo.UNet, lambda: zoo.images(64)(8, 0), "middle", {"recompute": True}),
    ],
    ids=["bert", "checkpointed", "convolutions", "recomputed"],
)
def test_predicted_memory_is_what_training_uses(build, make_inputs, cut, options):
    args, kwargs = make_inputs()
    others = {device: live_bytes(device) for device in TWO}
    model = fxsplit.compile(build(), devices=TWO, split_at=[cut], example_args=args, example_kwargs=kwargs, **options)
    for device in TWO:
        torch.accelerator.reset_peak_memory_stats(device)
    train(model, *args, **kwargs)
    for device, predicted in report(model)["peak_bytes"].items():
        used = torch.accelerator.max_memory_allocated(device) - others[device]
        assert 0.95 * used <= predicted <= 1.3 * used + MIB


def test_a_model_too_big_for_any_one_device_is_planned_and_trained():
    cap(THREE, 9 * MIB)
    model = fxsplit.compile(mlp(*[256] * 16), devices=THREE)
    train(model, torch.randn(8, 256))
    assert devices_of(model) == set(THREE)


def tight():
    limits = dict.fromkeys(TWO, "6MiB")
    return split(mlp(*[64] * 9), objective="time", max_memory=limits, recompute=False, microbatches=1)


def test_a_larger_input_is_planned_for_or_refused_before_it_runs():
    model, reference = tight()
    assert_same_step(model, reference, torch.randn(1, 64))
    assert len(devices_of(model)) == 1
    assert_same_step(model, reference, torch.randn(1600, 64))
    assert len(devices_of(model)) == 2
    with pytest.raises(fxsplit.DoesNotFitError, match="MiB") as refusal:
        model(torch.randn(16000, 64))
    assert refusal.value.needed_bytes > refusal.value.available_bytes
    assert_same_step(model, reference, torch.randn(1600, 64))


def test_weights_do_not_move_while_a_backward_is_pending():
    model, _ = tight()
    pending = model(torch.randn(1, 64))
    with pytest.raises(fxsplit.DoesNotFitError):
        model(torch.randn(1600, 64))
    pending.sum().backward()
    model(torch.randn(1600, 64))
    assert len(devices_of(model)) == 2


def test_the_first_training_call_makes_room_for_the_optimizer():
    model, reference = split(mlp(*[256] * 9), objective="time", max_memory=dict.fromkeys(TWO, "7MiB"))
    with torch.no_grad():
        assert_same_step(model, reference, torch.randn(1, 256))
    assert len(devices_of(model)) == 1
    assert_same_step(model, reference, torch.randn(1, 256))
    assert len(devices_of(model)) == 2
