"""The oracle is the loader that the model would get without fxsplit."""

import copy
import itertools
import json
import shutil

import accelerate
import diffusers
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from torch import nn

import fxsplit
from examples.benchmarks.architectures import ARCHITECTURES
from fxsplit.integrations.pretrained import members
from tests import zoo
from tests.support import TWO, assert_close

TRANSFORMERS = [name for name in ARCHITECTURES if name.startswith("transformers/")]
DTYPES = torch.float16, torch.bfloat16, torch.float32
EMPTIERS = lambda: torch.device("meta"), accelerate.init_empty_weights
BLOCKS = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
DIFFUSERS = {
    "UNet2DConditionModel": BLOCKS
    | {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 8,
    },
    "AutoencoderKL": {"block_out_channels": (8,), "norm_num_groups": 4},
    "DiTTransformer2DModel": {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8},
    "SD3Transformer2DModel": {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8},
    "WanTransformer3DModel": {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "ffn_dim": 8},
}


def loaded(build, source, empty=EMPTIERS[0], **options):
    with empty():
        model = build()
    return fxsplit.compile(model, devices=TWO, weights=source, **options)


def ties(model):
    tensors = members(model)
    return {name: min(other for other in tensors if tensors[other] is tensor) for name, tensor in tensors.items()}


def assert_same_model(model, reference):
    got, want = members(model), members(reference)
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].dtype == want[name].dtype, name
        assert torch.equal(got[name].cpu(), want[name]), name
    assert ties(model) == ties(reference)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    (file,) = folder.glob("*.safetensors")
    tensors = copy.deepcopy(load_file(file))
    change(tensors)
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "dtype", "empty"), list(zip(TRANSFORMERS, itertools.cycle(DTYPES), itertools.cycle(EMPTIERS)))
)
def test_transformers_models_are_those_of_from_pretrained(name, dtype, empty, tmp_path):
    source = ARCHITECTURES[name][0]()
    source.save_pretrained(tmp_path)
    kind = type(source)
    model = loaded(lambda: kind._from_config(kind.config_class.from_pretrained(tmp_path), dtype=dtype), tmp_path, empty)
    assert_same_model(model, kind.from_pretrained(tmp_path, dtype=dtype))


@pytest.mark.parametrize("name", DIFFUSERS)
@pytest.mark.parametrize("empty", EMPTIERS)
def test_diffusers_models_are_those_of_from_pretrained(name, empty, tmp_path):
    kind = getattr(diffusers, name)
    kind(**DIFFUSERS[name]).save_pretrained(tmp_path)
    model = loaded(lambda: kind.from_config(kind.load_config(tmp_path)).half(), tmp_path, empty)
    assert_same_model(model, kind.from_pretrained(tmp_path, torch_dtype=torch.float16))


def test_diffusers_renames_the_keys_of_old_attention_blocks(tmp_path):
    def age(tensors):
        for key, (new, old) in itertools.product(list(tensors), {"to_q": "query", "to_out.0": "proj_attn"}.items()):
            if new in key:
                tensors[key.replace(new, old)] = tensors.pop(key)

    (source := diffusers.AutoencoderKL(**DIFFUSERS["AutoencoderKL"])).save_pretrained(tmp_path)
    edit_tensors(tmp_path, age)
    assert_same_model(loaded(lambda: type(source).from_config(source.config), tmp_path), source)


def llama_of(folder):
    return lambda: T.AutoModelForCausalLM.from_config(T.AutoConfig.from_pretrained(folder))


def test_a_cast_on_meta_does_not_round_the_rotary_table(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    model = loaded(lambda: zoo.llama().bfloat16(), tmp_path)
    assert_same_model(model, T.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))


@pytest.mark.parametrize("planned", [False, True])
def test_a_stored_head_is_kept_though_the_config_ties_it(planned, tmp_path):
    (source := zoo.llama()).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    tokens = zoo.tokens(2, 5)
    with pytest.warns(UserWarning, match="no longer tied"):
        model = loaded(llama_of(tmp_path), tmp_path, example_args=(tokens,) if planned else None)
    assert_close(model(tokens).logits, source(tokens).logits)
    model.save_pretrained(tmp_path / "again")
    assert "lm_head.weight" in load_file(tmp_path / "again" / "model.safetensors")


def test_an_equal_stored_head_stays_tied(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    model = loaded(llama_of(tmp_path), tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_failed_compile_leaves_ties_dtypes_and_settings(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with torch.device("meta"):
        model = llama_of(tmp_path)()
    before, attributes = members(model), dict(vars(model))
    with pytest.raises(fxsplit.FxsplitError, match="rejects"), pytest.warns(UserWarning, match="no longer tied"):
        fxsplit.compile(model, devices=TWO, weights=tmp_path, example_kwargs={"inputs_embeds": torch.ones(2, 3, 5)})
    assert all(each is before[name] and each.is_meta for name, each in members(model).items())
    assert vars(model).keys() == attributes.keys()
    assert all(each is attributes[name] for name, each in vars(model).items())


def test_generation_settings_are_the_checkpoints_but_for_the_users(tmp_path):
    source = zoo.llama()
    source.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.6, top_k=9)
    source.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = llama_of(tmp_path)()
    model.generation_config.top_k = 3
    settings = fxsplit.compile(model, devices=TWO, weights=tmp_path).generation_config
    assert (settings.eos_token_id, settings.temperature, settings.top_k) == ([2, 7], 0.6, 3)


def test_a_new_head_is_initialized(tmp_path):
    (source := zoo.llama()).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no use for lm_head|lacks score.weight, so they are newly initialized"):
        model = loaded(lambda: T.LlamaForSequenceClassification(source.config), tmp_path)
    assert_same_model(model.model, source.model)
    assert model.score.weight.std().item() == pytest.approx(source.config.initializer_range, rel=0.3)


def test_missing_layers_are_refused(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=4)
    with pytest.raises(fxsplit.FxsplitError, match=r"no values for model\.layers\.3"):
        loaded(llama_of(tmp_path), tmp_path)


class Transposed(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}top"), 2 * state.pop(f"{prefix}bottom")], 1).T
        super()._load_from_state_dict(state, prefix, *rest)


def test_keys_are_converted_and_may_be_absent_as_under_load_state_dict(tmp_path):
    def build():
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        return nn.Sequential(normed, nn.BatchNorm1d(4), Transposed(4, 6), nn.LazyLinear(2), nn.LSTM(2, 2))

    source = build()
    source(torch.randn(3, 4))
    state = {key: each.clone() for key, each in source.state_dict().items()}
    state["0.weight_g"], state["0.weight_v"] = (state.pop(f"0.parametrizations.weight.original{n}") for n in "01")
    state["2.top"], state["2.bottom"] = torch.randn(2, 4, 3).unbind()
    del state["2.weight"], state["1.num_batches_tracked"]
    save_file({key: each.clone() for key, each in state.items()}, tmp_path / "model.safetensors")
    reference, x = build(), torch.randn(3, 4)
    reference.load_state_dict(load_file(tmp_path / "model.safetensors"))
    model = loaded(build, tmp_path)
    assert_same_model(model, reference)
    assert_close(model(x)[0], reference(x)[0])


@pytest.mark.parametrize("name", ["", "model.safetensors.index.fp16.json"])
def test_the_index_of_a_variant_is_followed(name, tmp_path):
    (source := zoo.llama().half().float()).save_pretrained(tmp_path, variant="fp16", max_shard_size="100KB")
    model = loaded(zoo.llama, tmp_path / name)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(model.parameters(), source.parameters(), strict=True))


@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize("layout", ["named by the config", "a key in two shards"])
def test_the_files_are_those_that_from_pretrained_reads(layout, place, tmp_path, monkeypatch):
    folder, cache = tmp_path / "repository", tmp_path / "cache"
    zoo.llama().save_pretrained(folder, max_shard_size="100KB")
    other = {name: each + 1 for name, each in zoo.llama().state_dict().items()}
    if layout == "named by the config":
        edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
        save_file(other, folder / "tuned.safetensors", {"format": "pt"})
    else:
        save_file(other, max(folder.glob("model-*")), {"format": "pt"})

    def download(name, allow_patterns):
        cache.mkdir(exist_ok=True)
        for file in itertools.chain.from_iterable(map(folder.glob, allow_patterns)):
            shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = loaded(zoo.llama, folder if place == "folder" else "some/model")
    assert_same_model(model, T.LlamaForCausalLM.from_pretrained(folder))
