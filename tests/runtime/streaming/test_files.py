"""Weights that the host has no room for stay in their files."""

import os

import accelerate
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_model

import fxsplit
from fxsplit.weights.origins import is_in_file
from tests import zoo
from tests.device_memory import cap
from tests.runtime.streaming.support import ONE, chain, size_of
from tests.support import assert_close, assert_same_step, report

X = torch.linspace(-1, 1, 1024).view(4, 256)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def reference(file):
    save_model(model := chain().requires_grad_(False), file)
    return model


@pytest.fixture
def model(reference, file):
    with torch.device("meta"):
        model = chain().requires_grad_(False)
    cap(ONE, 0.4 * size_of(model))
    return fxsplit.compile(model, devices=ONE, offload=True, weights=file, max_memory={"cpu": "600KiB"})


def in_memory_bytes(model):
    return sum(each.nbytes for each in model.parameters() if each.is_cpu and not is_in_file(each))


def test_the_host_holds_no_more_than_its_share(model, reference):
    assert in_memory_bytes(model) <= 600 << 10
    assert_close(model(X), reference(X))
    assert 256 << 10 <= in_memory_bytes(model) <= 600 << 10
    assert report(model)["offload"]["file_bytes"] > 1 << 20
    assert report(model)["mode"] == "graph"


def test_a_change_to_a_weight_is_used_and_never_reaches_the_file(model, reference, file):
    before = file.read_bytes()
    for _ in range(2):
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.mul_(1.2)
        assert_close(model(X), reference(X))
    assert_close(*(torch.cat([each.cpu().flatten() for each in m.state_dict().values()]) for m in (model, reference)))
    assert file.read_bytes() == before


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-4096, os.SEEK_END)
        opened.write(bytes(4096))


@pytest.mark.parametrize("change", [overwrite, os.remove, lambda file: os.truncate(file, 100)])
def test_a_file_that_changes_is_an_error_and_never_wrong_values(model, file, change):
    model(X)
    change(file)
    weight = next(filter(is_in_file, model.parameters()))
    for use in (weight.sum, lambda: model(X), model.state_dict, model.half, lambda: fxsplit.restore(model)):
        with pytest.raises(fxsplit.FxsplitError, match=r"model\.safetensors has (changed|vanished)"):
            use()


def test_a_restored_model_no_longer_needs_its_file(model, reference, file):
    model(X)
    fxsplit.restore(model)
    overwrite(file)
    assert_close(model(X), reference(X))
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    assert list(model.state_dict()) == list(reference.state_dict())


def test_saving_elsewhere_gives_the_same_weights(model, file):
    model(X)
    save_model(model, other := file.with_name("other.safetensors"))
    assert all(map(torch.equal, load_file(other).values(), load_file(file).values()))


def test_weights_that_are_trained_need_room_on_the_host(model):
    with pytest.raises(fxsplit.DoesNotFitError, match="on the host"):
        model.requires_grad_(True)(X)


@pytest.mark.usefixtures("streaming_everything")
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_model_that_accelerate_has_offloaded_is_taken_over(place, tmp_path):
    (reference := zoo.gpt2()).save_pretrained(tmp_path)
    model = T.GPT2LMHeadModel.from_pretrained(tmp_path).train()
    places = {name: place for name, _ in model.transformer.named_children() if name != "ln_f"} | {"ln_f": "sim:0"}
    places = {f"transformer.{name}": each for name, each in places.items()} | {"lm_head": place}
    accelerate.dispatch_model(model, places, main_device="sim:0", offload_dir=tmp_path / "offload")
    with torch.no_grad():
        model(zoo.tokens(1, 4))
    with pytest.raises(fxsplit.FxsplitError, match="offload=True"):
        fxsplit.compile(model, devices=ONE)
    assert_same_step(fxsplit.compile(model, devices=ONE, offload=True), reference, **zoo.labelled(2, 0)[1])
    assert model.lm_head.weight is model.transformer.wte.weight
