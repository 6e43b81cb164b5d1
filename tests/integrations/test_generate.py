import copy
import inspect
import pickle
import warnings

import peft
import pytest
import torch
import transformers as T

import fxsplit
from tests import simdev, zoo
from tests.recipes import run_recipe
from tests.support import (
    THREE,
    TWO,
    WORKERS,
    assert_close,
    assert_same_step,
    balanced,
    count_traces,
    devices_of,
    report,
    split,
)

GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "use_cache": True}
CACHE = "cache" if "cache" in inspect.signature(T.LlamaForCausalLM.forward).parameters else "past_key_values"


def assert_same_text(model, reference, prompt, device="cpu", **settings):
    with warnings.catch_warnings():
        if device == "cpu":
            # Older transformers give any model on an accelerator this warning.
            warnings.filterwarnings("ignore", r"You are calling \.generate\(\) with the `input_ids` being on a device")
        got = model.generate(input_ids=prompt.to(device), **GREEDY | settings)
    assert got.device == torch.device(device)
    assert torch.equal(got.cpu(), reference.generate(input_ids=prompt, **GREEDY | settings))


@pytest.mark.parametrize(("build", "first"), [(zoo.llama, "sim:2"), (zoo.t5, "cpu")])
def test_generate_can_be_the_first_call_with_the_prompt_anywhere(build, first):
    model, reference = balanced(build().eval(), THREE)
    with warnings.catch_warnings(action="error"):
        assert_same_text(model, reference, zoo.tokens(2, 6), first)
    for device in ("cpu", "sim:1"):
        assert_same_text(model, reference, zoo.tokens(2, 6), device, num_beams=3)
    assert_same_text(model, reference, zoo.tokens(2, 6), "sim:1", cache_implementation="static")
    assert len(devices_of(model)) > 1


def windowed():
    return T.MistralForCausalLM(T.MistralConfig(**zoo.SMALL, num_key_value_heads=2, sliding_window=5))


@pytest.mark.parametrize(
    ("build", "settings"),
    [(zoo.llama, {"num_beams": 2}), (zoo.llama, {"cache_implementation": "static"}), (windowed, {}), (zoo.t5, {})],
)
def test_decoding_steps_share_a_graph(build, settings, monkeypatch):
    model, reference = split(build().eval(), objective="memory", mode="graph")
    prompt = zoo.tokens(2, 7)
    settings = settings | {"attention_mask": (torch.arange(7) >= torch.tensor([[0], [2]])).long()}
    assert_same_text(model, reference, prompt, **settings)
    traces = count_traces(monkeypatch)
    assert_same_text(model, reference, prompt, **settings | {"max_new_tokens": 12, "min_new_tokens": 12})
    assert len(traces) <= 3


def test_a_cache_is_brought_up_to_date_where_its_layers_are():
    model, reference = split(zoo.llama().eval(), split_at=["model.layers.1"], mode="graph")
    ids, caches = zoo.tokens(2, 9), []
    for each in (model, reference):
        with torch.no_grad():
            cache = each(ids[:, :5], use_cache=True).past_key_values
            layers = cache.layers
            for start, end in ((5, 6), (6, 8)):
                assert each(ids[:, start:end], use_cache=True, **{CACHE: cache}).past_key_values is cache
            cache.crop(-2)
            each(ids[:, 6:], use_cache=True, **{CACHE: cache})
        assert cache.layers is layers
        caches.append(cache)
    assert [str(layer.keys.device) for layer in caches[0].layers] == ["sim:0", "sim:1", "sim:1"]
    for got, want in zip(*(cache.layers for cache in caches), strict=True):
        assert_close(torch.stack([got.keys, got.values]), torch.stack([want.keys, want.values]))


def test_generating_between_training_steps_keeps_the_pipeline():
    model, reference = balanced(zoo.t5(), microbatches=2)
    batch = zoo.labelled(4, 0)[1]
    assert_same_step(model, reference, **batch)
    stages = report(model)["stages"]
    with warnings.catch_warnings(action="error"):
        assert_same_text(model.eval(), reference.eval(), zoo.tokens(2, 6))
    assert_same_step(model.train(), reference.train(), **batch)
    assert (report(model)["mode"], report(model)["microbatches"], report(model)["stages"]) == ("graph", 2, stages)


def test_a_generate_of_the_models_own_returns_to_the_inputs_device():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = T.WhisperConfig(
        **sizes, **tokens, vocab_size=50, d_model=16, max_source_positions=8, begin_suppress_tokens=None
    )
    model, reference = balanced(T.WhisperForConditionalGeneration(config).eval(), THREE)
    speech, settings = torch.randn(2, 80, 16), {"max_new_tokens": 4, "min_new_tokens": 4}
    for device in ("cpu", "sim:2"):
        got = model.generate(speech.to(device), **settings)
        assert got.device == torch.device(device)
        assert torch.equal(got.cpu(), reference.generate(speech, **settings))


def test_assisted_generation_takes_a_prompt_from_anywhere():
    model, reference = balanced(zoo.llama().eval(), THREE)
    prompt = zoo.tokens(1, 3).repeat(1, 2)
    assert_same_text(model, reference, prompt, "sim:2", prompt_lookup_num_tokens=2)
    assisted = model.generate(prompt, assistant_model=zoo.llama().eval().to(model.device), **GREEDY)
    assert torch.equal(assisted, reference.generate(prompt, **GREEDY))


def test_a_cache_filled_elsewhere_is_used():
    model, reference = balanced(zoo.llama().eval(), THREE)
    prompt, cache = zoo.tokens(2, 6), T.DynamicCache(config=reference.config)
    given = {CACHE: cache}
    with torch.no_grad():
        reference(prompt[:, :4], use_cache=True, **given)
    assert torch.equal(model.generate(prompt, **given, **GREEDY), reference.generate(prompt, **GREEDY))


def test_generating_more_than_the_cache_has_room_for_is_refused():
    model = T.LlamaForCausalLM(T.LlamaConfig(**zoo.SMALL, head_dim=256)).eval()
    weight_bytes = sum(each.nbytes for each in model.parameters())
    token_bytes = 3 * 2 * 4 * 256 * 4  # Layers, keys and values, heads, their width, float32.
    fxsplit.compile(model, devices=TWO, max_memory=dict.fromkeys(TWO, weight_bytes // 2 + 8 * 40 * token_bytes))
    model.generate(zoo.tokens(8, 2), **GREEDY)
    with pytest.raises(fxsplit.DoesNotFitError, match="needs"):
        model.generate(zoo.tokens(8, 2), **GREEDY | {"max_new_tokens": 100, "min_new_tokens": 100})


def test_an_answer_that_may_stop_early_is_refused_only_when_its_cache_is_full():
    model = T.LlamaForCausalLM(T.LlamaConfig(**zoo.SMALL, head_dim=256)).eval()
    limit = sum(each.nbytes for each in model.parameters()) // 2 + 8 * 40 * (3 * 2 * 4 * 256 * 4)
    model, reference = split(model, max_memory=dict.fromkeys(TWO, limit))
    prompt, endless = zoo.tokens(8, 2), {"max_new_tokens": 100_000, "eos_token_id": None}
    assert_same_text(model, reference, prompt, **endless, stopping_criteria=[stop_at(20)])
    with pytest.raises(fxsplit.DoesNotFitError, match=r"had not ended after \d\d tokens"):
        model.generate(prompt, **GREEDY | endless, stopping_criteria=[stop_at(200)])


def stop_at(length):
    return lambda ids, *_, **__: torch.full((len(ids),), ids.shape[1] >= length, device=ids.device)


def test_a_long_prompt_does_not_leave_short_ones_on_a_slow_device():
    simdev.set_device("sim:0", slowdown=50)
    simdev.set_device("sim:1", slowdown=150)
    model, reference = split(zoo.llama().eval(), objective="time")
    assert_same_text(model, reference, zoo.tokens(32, 32), max_new_tokens=1, min_new_tokens=1)
    assert devices_of(model) == set(TWO)
    assert_same_text(model, reference, zoo.tokens(1, 4))
    assert devices_of(model) == {"sim:0"}


def test_copies_and_restored_models_generate():
    model, reference = balanced(zoo.gpt2().eval(), WORKERS)
    assert_same_text(model, reference, zoo.tokens(2, 6))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fxsplit.restore(model)):
        assert_same_text(each, reference, zoo.tokens(2, 6))
    assert vars(model).keys() == vars(reference).keys()


def test_a_prefix_tuned_model_generates_and_trains():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, reference = balanced(peft.get_peft_model(zoo.llama(), config).eval(), THREE)
    prompt = zoo.tokens(2, 6)
    assert_same_text(model, reference, prompt)
    assert_same_step(model.train(), reference.train(), **zoo.labelled(4, 0)[1])
    assert len(devices_of(model)) > 1


def test_the_generate_recipe(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    given = {"name": tmp_path, "prompt": zoo.tokens(2, 4)}
    got, want = (run_recipe("huggingface.md", "generate", split=each, **given) for each in (True, False))
    assert got["tokens"].tolist() == want["tokens"].tolist()
    assert devices_of(got["model"]) == set(TWO)
