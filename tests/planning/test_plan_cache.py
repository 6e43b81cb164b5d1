"""A second start neither measures nor solves, unless something has changed that the plan depends on."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsplit
from fxsplit import compiler, files
from tests import simdev
from tests.support import TWO, assert_same_step, devices_of, report, split

MIB = 1 << 20


@pytest.fixture(autouse=True)
def solved(tmp_path, monkeypatch):
    """A list that gets an item for each plan that is not from the cache, which starts empty."""
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path))
    for device in TWO:
        simdev.set_device(device, slowdown=30)
    simdev.set_link(0, 1, bytes_per_s=1e8, latency_s=2e-3)
    plans, plan_anew = [], compiler._plan_anew
    monkeypatch.setattr(compiler, "_plan_anew", lambda *args: plans.append(1) or plan_anew(*args))
    return plans


def mlp(width=256, activation=nn.ReLU):
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), activation())))


def plan(model=None, rows=4, **options):
    model, options = model or mlp(), {"devices": TWO, "microbatches": 1} | options
    return fxsplit.plan(model, example_args=(torch.randn(rows, model[0].in_features),), **options)


def on_paper(model=None, **options):
    return plan(model, devices="2x T4", **options)


def test_a_second_model_gets_the_first_ones_plan_and_the_same_results(solved):
    first = plan(objective="memory")
    model, reference = split(mlp(), objective="memory", microbatches=1)
    assert_same_step(model, reference, torch.randn(4, 256))
    assert len(solved) == 1
    assert report(model)["stages"] == report(first)["stages"]


def test_the_key_is_the_same_in_another_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import logging, torch, fxsplit\n"
        "if __name__ == '__main__': logging.basicConfig(level='INFO')\n"
        "model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))\n"
        "fxsplit.plan(model, devices='3x T4', example_args=torch.ones(2, 8), keep_together=list('012345'))"
    )
    runpy.run_path(str(script))
    environment = os.environ | {"PYTHONPATH": str(Path(fxsplit.__file__).parents[1])}
    log = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True).stderr
    assert [word in log for word in ("planning", "measuring", "solving")] == [True, False, False]


def with_gradients():
    model = mlp()
    model(torch.ones(256)).sum().backward()
    return model


def tied():
    model = mlp()
    model[2].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    "other",
    [
        lambda: on_paper(rows=5),
        lambda: on_paper(mlp(128)),
        lambda: on_paper(mlp(activation=nn.GELU)),
        lambda: on_paper(mlp().requires_grad_(False)),
        lambda: on_paper(with_gradients()),
        lambda: on_paper(tied()),
        lambda: on_paper(optimizer="SGD"),
        lambda: on_paper(split_at=[2]),
        lambda: on_paper(link="10gbe"),
        lambda: plan(devices="2x A100 80GB"),
    ],
)
def test_another_model_call_option_or_card_is_planned_anew(solved, other):
    assert on_paper() == on_paper()
    other()
    assert len(solved) == 2


def test_another_version_is_planned_anew(solved, monkeypatch):
    on_paper()
    monkeypatch.setattr(files, "source_digest", lambda: "another")
    on_paper()
    assert len(solved) == 2


def test_free_memory_is_checked_at_each_start(solved):
    def devices_with(memory):
        for device in TWO:
            simdev.set_device(device, slowdown=30, memory=memory)
        return {weight.device for weight in plan(recompute=False).weights.values()}

    assert [len(devices_with(memory * MIB)) for memory in (4, 64, 4, 32)] == [2, 1, 2, 1]
    assert len(solved) == 2


def test_a_slower_device_or_link_is_noticed(solved):
    plan(split_at=[4])
    simdev.set_link(0, 1, bytes_per_s=1e8, latency_s=5e-2)
    plan(split_at=[4])
    simdev.set_device(0, slowdown=300)
    plan(split_at=[4])
    assert len(solved) == 3


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: text.replace("1", "2"), lambda text: "\0\xff"]
)
def test_a_damaged_plan_is_made_again(solved, tmp_path, damage):
    first = on_paper()
    (file,) = tmp_path.iterdir()
    assert json.loads(file.read_text())
    file.write_text(damage(file.read_text()))
    assert on_paper() == first == on_paper()
    assert len(solved) == 2


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path / "file"))
    model, reference = split(mlp(8), objective="memory")
    assert_same_step(model, reference, torch.randn(4, 8))
    assert devices_of(model) == set(TWO)


@pytest.mark.parametrize(("limit", "value"), [("MAX_CACHE_FILES", 2), ("MAX_CACHE_BYTES", 2500)])
def test_the_cache_drops_what_was_used_longest_ago_and_no_other_file(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(files, limit, value)
    cache, own = files.DiskCache("test", json.dumps, json.loads), tmp_path / "own.json"
    own.write_text("x" * 5000)
    for key in "abc":
        cache.save(key, 0, key * 1000)
        for file in tmp_path.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
        assert cache.find("a", str.upper) == "A" * 1000
    assert [key for key in "abc" if cache.find(key, str.upper)] == ["a", "c"]
    assert own.exists()
