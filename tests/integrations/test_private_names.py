"""A name that a library has dropped turns off only what needs it, and the message gives that library's version."""

import pkgutil
import sys
import warnings

import diffusers
import peft
import torch
import transformers as T
from torch import nn

import fxsplit
from fxsplit import integrations
from fxsplit.integrations import huggingface, private_names
from tests import zoo
from tests.support import TWO, assert_same_step, report, split


def forget_look_ups():
    private_names.optional.cache_clear()
    huggingface._let_pipelines_take_a_device.cache_clear()


def test_each_missing_name_is_reported_with_its_version(tmp_path, monkeypatch):
    def autoencoder():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)

    def llama():
        return T.LlamaForCausalLM(T.LlamaConfig(**zoo.SMALL | {"num_hidden_layers": 1}))

    def load(build):
        with torch.device("meta"):
            model = build()
        return fxsplit.compile(model, devices=TWO, weights=tmp_path / build.__name__)

    def use_transformers():
        integrations.generation_patches(model := load(llama))
        vars(model)["_use_kernels"] = True
        integrations.take_over(model)

    def use_diffusers():
        integrations.check_pipeline(diffusers.DDPMPipeline(load(autoencoder), diffusers.DDPMScheduler()))

    def use_peft():
        model = peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), peft.LoraConfig(target_modules=["0"]))
        return [
            (integrations.is_adapted_layer(each), integrations.methods_across_layers(each)) for each in model.modules()
        ]

    for build in (llama, autoencoder):
        build().save_pretrained(tmp_path / build.__name__)
    resolve = pkgutil.resolve_name
    monkeypatch.setattr(T.Pipeline, "__init__", T.Pipeline.__init__)

    def messages(use, is_missing):
        forget_look_ups()
        monkeypatch.setattr(pkgutil, "resolve_name", lambda path: resolve("torch:gone" if is_missing(path) else path))
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                use()
            except fxsplit.FxsplitError as error:
                return str(error)
            finally:
                forget_look_ups()
        return " ".join(str(each.message) for each in caught)

    for library, use in {"transformers": use_transformers, "diffusers": use_diffusers, "peft": use_peft}.items():
        paths = []
        assert "has no" not in messages(use, paths.append)
        assert len(paths) > 2
        for path in {each for each in paths if each.startswith(library)}:
            name = path.replace(":", ".").rstrip(".")
            assert f"{library} {sys.modules[library].__version__} has no {name}" in messages(use, path.__eq__)


def test_other_models_do_not_need_the_names_of_transformers(monkeypatch):
    monkeypatch.delattr("transformers.masking_utils.find_packed_sequence_indices")
    monkeypatch.delattr("transformers.utils.output_capturing._active_collector")
    model, reference = split(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), split_at=["1"])
    assert_same_step(model, reference, torch.randn(4, 4))
    assert report(model)["mode"] == "graph"
