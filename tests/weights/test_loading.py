import contextlib
import copy
import json
import os
import pickle
import shutil
import sys
import weakref

import accelerate
import psutil
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from torch import nn

import fxsplit
from fxsplit.weights import Weights
from fxsplit.weights.origins import FileOrigin
from tests import zoo
from tests.support import THREE, TWO, assert_close, assert_same_step, devices_of


def on_meta(build):
    with torch.device("meta"):
        return build()


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 4))


@pytest.fixture
def saved(tmp_path):
    reference = mlp()
    save_file(reference.state_dict(), tmp_path / "mlp.safetensors")
    return reference, tmp_path / "mlp.safetensors"


def assert_same_tensors(model, reference):
    want = dict(reference.named_parameters()) | dict(reference.named_buffers())
    got = dict(model.named_parameters()) | dict(model.named_buffers())
    assert list(got) == list(want)
    for name in want:
        assert torch.equal(got[name].cpu(), want[name]), name


@pytest.mark.parametrize("build", [zoo.llama, zoo.gpt2, zoo.t5, zoo.mixtral, zoo.bert_masked_lm, zoo.clip])
def test_shards_fill_tied_fused_and_computed_tensors(build, tmp_path):
    reference = build()
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    model, random_state = on_meta(build), torch.get_rng_state()
    parameters = list(model.parameters())
    fxsplit.compile(model, devices=THREE, weights=tmp_path)
    assert_same_tensors(model, reference)
    assert all(p is q and type(p) is nn.Parameter for p, q in zip(model.parameters(), parameters, strict=True))
    assert len(devices_of(model)) > 1
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("planned", ["at the first call", "from examples", "beforehand"])
def test_a_loaded_model_trains_like_the_saved_one(planned, saved):
    (reference, file), model, x = saved, on_meta(mlp), torch.randn(4, 8)
    options = {"devices": TWO, "objective": "memory"}
    if planned == "from examples":
        options["example_args"] = (x,)
    elif planned == "beforehand":
        options = {"plan": fxsplit.plan(model, example_args=(x,), **options)}
    fxsplit.compile(model, weights=str(file), **options)
    assert_same_step(model, reference, x)
    assert devices_of(model) == set(TWO)


def test_copies_do_not_read_the_checkpoint_again(saved):
    (reference, file), x = saved, torch.randn(4, 8)
    model = fxsplit.compile(on_meta(mlp), devices=["cpu"], weights=file)
    file.write_bytes(bytes(file.stat().st_size))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_close(each(x), reference(x))


def test_a_backbone_loads_from_a_checkpoint_with_a_head_in_its_own_dtype(tmp_path):
    reference = zoo.bert_classifier()
    reference.save_pretrained(tmp_path)
    model = nn.ModuleDict({"head": nn.Linear(4, 4), "bert": on_meta(lambda: T.BertModel(reference.config).bfloat16())})
    with pytest.warns(UserWarning, match="no use for classifier.bias"):
        fxsplit.compile(model, devices=TWO, weights={"bert": tmp_path})
    assert_same_tensors(model.bert, reference.bert.bfloat16())


def test_a_hub_name_is_fetched(saved, tmp_path, monkeypatch):
    reference, file = saved
    shutil.move(file, tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"some/model": tmp_path}[name])
    assert_same_tensors(fxsplit.compile(on_meta(mlp), devices=TWO, weights="some/model"), reference)


def test_one_tensor_is_in_host_memory_at_a_time(saved, monkeypatch):
    read, earlier = FileOrigin.view, []

    def read_alone(self):
        assert all(each() is None for each in earlier)
        earlier.append(weakref.ref(tensor := read(self)))
        return tensor

    monkeypatch.setattr(FileOrigin, "view", read_alone)
    fxsplit.compile(on_meta(mlp), devices=TWO, weights=saved[1])
    assert len(earlier) == len(saved[0].state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("2.bias"), r"no values for 2\.bias"),
        (lambda tensors: tensors.update({"3.weight": torch.zeros(5, 16)}), r"3\.weight: .*\[5, 16\].*\[4, 16\]"),
        (lambda tensors: tensors.update({"3.bias": torch.zeros(4, dtype=torch.float8_e4m3fn)}), "quantized"),
        (lambda tensors: tensors.clear(), "not a checkpoint of this Sequential"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_moves(change, message, saved):
    tensors, model = copy.deepcopy(load_file(saved[1])), on_meta(mlp)
    change(tensors)
    save_file(tensors, saved[1])
    with pytest.raises(fxsplit.FxsplitError, match=message):
        fxsplit.compile(model, devices=TWO, weights=saved[1])
    assert devices_of(model) == {"meta"}


def test_bad_sources_are_named(saved, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.bin").write_bytes(saved[1].read_bytes()[:-9])
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"0.bias": "gone.safetensors"}}')
    (tmp_path / "b.safetensors.index.json").write_text("[]")
    for source, message in [
        (tmp_path / "absent", "no such file"),
        (tmp_path / "empty", "no .safetensors file"),
        (tmp_path / "cut.bin", "not a whole safetensors file"),
        (tmp_path / "a.safetensors.index.json", "gone.safetensors, which is missing"),
        (tmp_path / "b.safetensors.index.json", "not an index"),
        ({"encoder": saved[1]}, "'encoder', which is not a submodule"),
        (saved[0].state_dict(), "got a Tensor"),
    ]:
        with pytest.raises(fxsplit.FxsplitError, match=message):
            fxsplit.compile(on_meta(mlp), devices=TWO, weights=source)


def test_tensors_that_cannot_be_rebuilt_are_named(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    model = on_meta(zoo.llama)
    model.model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    model.scale = torch.ones(3, device="meta")
    with pytest.raises(fxsplit.FxsplitError, match=r"holds model\.table, scale,"):
        fxsplit.compile(model, devices=TWO, weights=tmp_path)


def test_a_failed_load_leaves_the_model_empty(saved):
    model = on_meta(mlp)
    with pytest.raises(fxsplit.FxsplitError), Weights.open(model, saved[1]) as weights:  # noqa: PT012
        save_file({"0.weight": torch.zeros(16, 8)}, saved[1])
        weights.load(dict.fromkeys(["0.weight", "0.bias"], torch.device("cpu")))
    assert devices_of(model) == {"meta"}


@pytest.mark.parametrize("empty", [contextlib.nullcontext, accelerate.init_empty_weights])
def test_a_missing_key_is_refused_unless_its_layer_alone_has_values(empty, saved):
    tensors = copy.deepcopy(load_file(saved[1]))
    del tensors["1.running_var"]
    save_file(tensors, saved[1])
    with empty():
        model = mlp()
    with pytest.raises(fxsplit.FxsplitError, match=r"no values for 1\.running_var"):
        fxsplit.compile(model, devices=TWO, weights=saved[1])
    model = on_meta(mlp)
    model[1] = nn.BatchNorm1d(16)
    with pytest.warns(UserWarning, match="own values stay"):
        fxsplit.compile(model, devices=TWO, weights=saved[1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_the_hosts_memory_opens(tmp_path):
    size, values = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total), torch.randn(2, 8)
    entries = {
        "huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "weight": {"dtype": "F32", "shape": [2, 8], "data_offsets": [size, size + values.nbytes]},
    }
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write((512).to_bytes(8, "little") + json.dumps(entries).encode().ljust(512))
        file.seek(size, os.SEEK_CUR)
        file.write(values.numpy().tobytes())
    with pytest.warns(UserWarning, match="no use for huge"):
        model = fxsplit.compile(nn.Linear(8, 2, bias=False, device="meta"), devices=TWO, weights=tmp_path)
    assert torch.equal(model.weight.cpu(), values)
