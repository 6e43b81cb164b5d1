"""The choice between a pipeline, shards and a pipeline of sharded stages."""

import json

import pytest
import torch
from torch import nn

import fxsplit
from fxsplit.planning import groups
from tests import simdev
from tests.runtime.shards.test_programs import normed
from tests.support import TWO, assert_same_step, report, split


def planned(model, shape, devices="2x titanxp", **options):
    with torch.device("meta"):
        return fxsplit.plan(model(), devices=devices, example_args=torch.empty(shape), **options)


def wide():
    return normed(depth=4, width=128)


def convolutions():
    return nn.Sequential(*(nn.Conv2d(64 if n else 3, 64, 3, padding=1) for n in range(4)), nn.AdaptiveAvgPool2d(1))


def encoder():
    return nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(2))).eval()


@pytest.mark.parametrize(
    ("model", "shape", "axis"),
    [
        (wide, (64, 3, 64, 64), "samples"),
        (convolutions, (1, 3, 512, 512), "rows"),
        (encoder, (1, 8192, 512), "tokens"),
    ],
)
def test_what_a_pipeline_cannot_speed_up_is_sharded(model, shape, axis):
    found = report(planned(model, shape))
    assert found["sharded"] == axis
    assert found["speedup_over_one_device"] > 1.5
    assert found["exchanges"]


def test_a_net_with_only_large_ops_gains_as_much():
    def net():
        blocks = [(nn.Conv2d(64 if n else 3, 64, 3, padding=1), nn.InstanceNorm2d(64)) for n in range(4)]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(64, 1, 1))

    assert report(planned(net, (1, 3, 1024, 1024)))["speedup_over_one_device"] > 1.5


def test_no_shards_are_planned_for_a_call_that_would_not_use_them():
    with torch.no_grad():
        plan = planned(lambda: convolutions().insert(1, nn.Dropout()), (1, 3, 512, 512))
    assert report(plan)["sharded"] is None


def test_a_group_that_does_not_fit_says_what_may():
    with pytest.raises(fxsplit.DoesNotFitError, match='shard="auto"'):
        planned(lambda: nn.Linear(1 << 17, 1 << 16), (2, 1 << 17), shard=True, offload=True)


def test_shares_follow_the_cards_speeds_and_are_shown():
    plan = planned(wide, (96, 3, 64, 64), "rtx3090,rtx3060")
    fast, slow = report(plan)["devices"]
    assert fast["share"] / slow["share"] == pytest.approx(slow["alone_s"] / fast["alone_s"], rel=0.05)
    assert f"{fast['share']:.0%}" in str(fxsplit.explain(plan))


@pytest.mark.parametrize("options", [{"link": "1gbe"}, {"shard": False}], ids=str)
def test_a_slow_link_or_the_option_leaves_one_card_alone(options):
    found = report(planned(wide, (8, 3, 64, 64), **options))
    assert found["sharded"] is None
    assert found["speedup_over_one_device"] >= 1


def test_an_image_whose_first_layer_fits_on_no_card_is_divided():
    shape, limit = (1, 3, 6144, 6144), {"devices": "8x titanxp"}
    with pytest.raises(fxsplit.DoesNotFitError):
        planned(convolutions, shape, shard=False, **limit)
    assert report(planned(convolutions, shape, **limit))["sharded"] == "rows"


def test_a_pipeline_of_sharded_stages_gives_the_same_results(monkeypatch):
    def in_pairs(self, goal, keep):
        return self._best([(0, 1), (2, 3)], self._divisible[1:], goal, float("inf"), keep)

    monkeypatch.setattr(groups.Grouping, "required", in_pairs)
    for index in range(4):
        simdev.set_device(index, slowdown=2000)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6)))
    model, reference = split(layers, [f"sim:{index}" for index in range(4)], shard=True, microbatches=2)
    for rows in (64, 5):
        assert_same_step(model, reference, torch.randn(rows, 64))
    found = report(model)
    assert (found["sharded"], found["microbatches"]) == ("samples", 2)
    assert {tuple(stage["devices"]) for stage in found["stages"]} == {("sim:0", "sim:1"), ("sim:2", "sim:3")}


def test_an_idle_device_is_named_once_with_the_reason():
    model, _ = split(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), TWO)
    with pytest.warns(UserWarning, match=r"does not use all devices.*Left out: sim:1\. .+") as seen:
        for rows in (1, 1, 2):
            model(torch.randn(rows, 8, device="sim:0"))
    assert len(seen) == 1


def test_a_model_that_cannot_be_sharded_as_asked_says_why():
    with pytest.warns(UserWarning, match="shard=True has no effect.*eager"):
        planned(normed, (4, 3, 8, 8), shard=True, mode="eager")


@pytest.mark.parametrize("other", [{"split_at": [1]}, {"pin": {"0": "sim:0"}}], ids=str)
def test_one_group_cannot_also_be_placed_by_hand(other):
    with pytest.raises(fxsplit.FxsplitError, match="shard"):
        split(normed(), shard=True, **other)


@pytest.mark.parametrize(
    ("damage", "said"), [({"devices": [0, 2]}, "does not exist"), ({"shares": [1.0]}, "a share for each")]
)
def test_a_plan_with_a_damaged_group_is_refused(tmp_path, damage, said):
    document = json.loads(planned(normed, (4, 3, 8, 8), shard=True).as_text())
    document["problem"]["groups"][0] |= damage
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(fxsplit.FxsplitError, match=said):
        fxsplit.Plan.load(tmp_path / "plan.json")
