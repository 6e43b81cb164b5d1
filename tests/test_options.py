import pytest
import torch
from torch import nn

import fxsplit
from tests import zoo
from tests.support import THREE, TWO, devices_of, report


def blocks(count=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(count)))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"devices": ["sim:0", "sim:9"]}, "sim:9"),
        ({"devices": ["cuda:7"]}, "cuda:7"),
        ({"devices": ["gpu0"]}, "gpu0"),
        ({"devices": []}, "devices"),
        ({"devices": "sim:0,sim:0"}, "twice"),
        ({"device": TWO}, "Did you mean devices"),
        ({"objective": "speed"}, "speed"),
        ({"mode": "fast"}, "fast"),
        ({"recompute": "maybe"}, "maybe"),
        ({"microbatches": 0}, "microbatches"),
        ({"microbatches": 2.5}, "2.5"),
        ({"max_memory": "1GiB"}, "dict"),
        ({"max_memory": {"sim:0": "lots"}}, "lots"),
        ({"max_memory": {"sim:0": "1,5 GiB"}}, "1,5"),
        ({"max_memory": {"sim:0": "1GiB 500MiB"}}, "one size"),
        ({"max_memory": {"sim:0": "120%"}}, "120%"),
        ({"max_memory": {"sim:0": 0.8}}, "80%"),
        ({"devices": "3090"}, "fxsplit.plan"),
        ({"max_memory": {"sim:5": "1GiB"}}, "sim:5"),
        ({"split_at": ["encoder"]}, "encoder"),
        ({"split_at": [9]}, "9"),
        ({"split_at": [0]}, "first stage"),
        ({"split_at": "1,2"}, "3 stages for 2 devices"),
        ({"devices": THREE, "split_at": "2,1"}, "order"),
        ({"split_at": ["1.1"], "keep_together": ["1"]}, "keep_together"),
        ({"pin": {"head": "sim:0"}}, "head"),
        ({"pin": {"1": "sim:5"}}, "sim:5"),
        ({"pin": {"1.0": "sim:0", "1.1": "sim:1"}, "keep_together": ["1"]}, "pin"),
        ({"keep_together": [nn.Conv2d]}, "Conv2d"),
        ({"optimizer": "adamz"}, "adamz"),
        ({"plan": "no-such-plan.json"}, "no-such-plan"),
        ({"example_args": (torch.ones(2, 17),)}, "17"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_model_as_it_was(options, named):
    model = blocks()
    members = dict(vars(model))
    with pytest.raises(fxsplit.FxsplitError, match=named):
        fxsplit.compile(model, **{"devices": TWO, "example_args": (torch.ones(2, 8),)} | options)
    assert (devices_of(model), vars(model)) == ({"cpu"}, members)


@pytest.mark.parametrize(
    ("devices", "cuts"),
    [(THREE, ["1", "3"]), (" SIM:0, sim:1 ,Sim:2,", "1, 3"), ([0, torch.device("sim:1"), "2"], (1, -1))],
)
def test_options_may_be_spelled_as_people_do(devices, cuts):
    limits = {0: " 1.5 gb", "SIM:1": 1 << 30}
    model = fxsplit.compile(
        blocks(), devices=devices, split_at=cuts, max_memory=limits, objective="Time", optimizer="sgd"
    )
    model(torch.ones(2, 8))
    assert [devices_of(block) for block in model] == [{"sim:0"}, {"sim:1"}, {"sim:1"}, {"sim:2"}]


def test_a_plan_for_cards_by_number_is_reported_under_the_names_of_the_devices_that_run_it():
    options = {"max_memory": {"RTX 3090": "50 %", "4090:0": "1e9"}, "split_at": [2], "example_args": torch.ones(2, 8)}
    plan = fxsplit.plan(blocks(), devices="3090,4090", **options)
    assert [device["capacity_bytes"] for device in report(plan)["devices"]] == [12 << 30, 10**9]
    model = fxsplit.compile(blocks(), plan=plan, devices="sim:2,sim:1")
    model(torch.ones(2, 8))
    assert [stage["device"] for stage in report(model)["stages"]] == ["sim:2", "sim:1"]
    assert [devices_of(block) for block in model] == [{"sim:2"}, {"sim:2"}, {"sim:1"}, {"sim:1"}]
    assert "rtx" not in str(fxsplit.explain(model))


def test_pins_and_uncut_modules_are_obeyed():
    model = blocks(3)
    pins = {"0": "sim:2", "2": ["sim:0", "sim:1"]}
    fxsplit.compile(model, devices=THREE, objective="memory", pin=pins, keep_together=["1", "2"])(torch.ones(2, 8))
    assert devices_of(model[0]) == {"sim:2"}
    assert devices_of(model[2]) < set(TWO)
    assert len(devices_of(model[1])) == 1


def test_a_saved_plan_is_applied_and_refused_for_another_model(tmp_path):
    x = torch.randn(2, 8)
    fxsplit.plan(blocks(), devices="2x Titan Xp", split_at=[3], example_args=(x,)).save(tmp_path / "plan.json")
    with pytest.raises(fxsplit.FxsplitError, match="devices="):
        fxsplit.compile(blocks(), plan=tmp_path / "plan.json")
    with pytest.raises(fxsplit.FxsplitError, match="another model"):
        fxsplit.compile(zoo.UNet(), plan=tmp_path / "plan.json", devices=TWO)
    model = fxsplit.compile(blocks(), plan=tmp_path / "plan.json", devices=TWO)
    model(x).sum().backward()
    assert (devices_of(model[:3]), devices_of(model[3])) == ({"sim:0"}, {"sim:1"})


def test_a_card_that_this_torch_cannot_drive_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "TITAN Xp")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
    with pytest.raises(fxsplit.FxsplitError, match=r"cuda:0.*TITAN Xp.*CUDA 12\.6 build of torch 2\.14 or older"):
        fxsplit.compile(blocks(), devices=["cuda:0", "cuda:1"])
