"""Decoding steps are recorded and replayed, and a program cannot tell."""

import pytest
import torch
import transformers as T
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxsplit
from fxsplit.residency import short_prompts
from tests import simdev, zoo
from tests.integrations.models import adapted
from tests.replay.support import LONG, assert_same_answer, count_replays
from tests.support import TWO, assert_close, balanced, report

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="the simulator's graphs need torch 2.12"),
    pytest.mark.filterwarnings("error:fxsplit could not replay", "ignore:You are calling .generate"),
]
SIZE = zoo.SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}


def llama(**changes):
    return T.LlamaForCausalLM(T.LlamaConfig(**SIZE | changes)).eval()


def counts():
    return sum(torch.tensor([each.replayed_ops, each.ops]) for each in map(simdev.usage, TWO))


MODELS = {
    "eager attention": lambda: llama(attn_implementation="eager"),
    "sliding window": lambda: T.MistralForCausalLM(T.MistralConfig(**SIZE, sliding_window=11)),
    "adapters": lambda: adapted(llama()),
    "encoder-decoder": zoo.t5,
}


@pytest.mark.parametrize("name", MODELS)
def test_decoding_steps_are_replayed_and_give_the_same_tokens(name):
    model, reference = balanced(MODELS[name]().eval())
    assert_same_answer(model, reference, 1, 7)
    before = counts()
    assert_same_answer(model, reference, 1, 9)
    replayed, ops = counts() - before
    assert replayed > 0.4 * ops


def test_padding_beams_sampling_and_an_answer_that_outgrows_its_buffers(monkeypatch):
    model, reference = balanced(llama())
    replays = count_replays(monkeypatch)
    for settings in ({}, {"num_beams": 2}, {"do_sample": True}, {"max_new_tokens": 330, "min_new_tokens": 330}):
        replays.clear()
        assert_same_answer(model, reference, 3, 8, **settings)
        assert len(replays) > 0.8 * (LONG | settings)["max_new_tokens"]


def test_a_padded_batch_is_replayed_beyond_the_window_of_some_layers(monkeypatch):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 6}
    replays = count_replays(monkeypatch)
    assert_same_answer(*balanced(T.Qwen2ForCausalLM(T.Qwen2Config(**SIZE, **kinds)).eval()), 2, 9)
    assert len(replays) > 20


def test_a_static_cache_is_replayed_on_two_devices(monkeypatch):
    replays = count_replays(monkeypatch)
    assert_same_answer(*balanced(llama(), split_at=["model.layers.1"]), 2, 7, cache_implementation="static")
    assert len(replays) > 20


def test_what_an_answer_returned_outlasts_the_next_one():
    model, reference = balanced(llama())
    ids, settings = zoo.tokens(1, 8), LONG | {"return_dict_in_generate": True, "output_logits": True}
    got, want = model.generate(ids, **settings), reference.generate(ids, **settings)
    model.generate(zoo.tokens(1, 8), **settings)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    for ours, theirs in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
        assert_close(ours.keys, theirs.keys)


CHANGES = {
    "weight": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 3.0),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, result: -result),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_is_seen(change, monkeypatch):
    replays, ids, answers = count_replays(monkeypatch), zoo.tokens(1, 6), []
    for each in balanced(llama()):

        def meddle(so_far, scores, each=each):
            if so_far.shape[1] == 18:
                assert replays
                CHANGES[change](each)
            return scores

        answers.append(each.generate(ids, logits_processor=[meddle], **LONG).tolist())
    assert answers[0] == answers[1]


def test_another_choice_of_kernels_gets_another_recording(caplog):
    model, reference = balanced(llama())
    assert_same_answer(model, reference, 1, 7)
    with caplog.at_level("INFO", "fxsplit"), sdpa_kernel(SDPBackend.MATH):
        assert_same_answer(model, reference, 1, 7)
    assert "recording" in caplog.text


def test_a_replay_that_goes_wrong_is_noticed_and_warned_of_once(monkeypatch):
    monkeypatch.setattr(torch.accelerator.Graph, "replay", lambda self: None)
    model, reference = balanced(llama())
    with pytest.warns(UserWarning, match="could not replay") as seen:
        assert_same_answer(model, reference, 1, 7)
        assert_same_answer(model, reference, 1, 9)
    assert sum("could not replay" in str(each.message) for each in seen) == 1


def test_the_option_turns_it_off(monkeypatch):
    replays = count_replays(monkeypatch)
    assert_same_answer(*balanced(llama(), replay=False), 1, 7)
    assert not replays


def test_restoring_a_model_frees_its_recordings():
    before = sum(map(torch.accelerator.memory_allocated, TWO))
    model, reference = balanced(llama())
    assert_same_answer(model, reference, 2, 7)
    fxsplit.restore(model, "cpu")
    assert sum(map(torch.accelerator.memory_allocated, TWO)) - before < 10_000


@pytest.mark.parametrize("is_roomy", [True, False])
def test_a_large_model_traces_short_prompts_of_a_new_kind_only_once_they_recur(is_roomy, monkeypatch):
    monkeypatch.setattr(short_prompts, "_MANY_SITES", 1)
    monkeypatch.setattr(short_prompts, "_MOST_TOKENS", 700)
    model, reference = balanced(llama(), max_memory={} if is_roomy else dict.fromkeys(TWO, 600_000))
    modes, one_token = [], {"max_new_tokens": 1, "min_new_tokens": 1}
    for rows in (1, 8, 8, 8):
        assert_same_answer(model, reference, rows, 12, **one_token)
        modes.append(report(model)["mode"])
    assert modes == ["graph", *["eager" if is_roomy else "graph"] * 2, "graph"]
