"""Language models on one sequence, which is pipelined along its tokens."""

import os
import threading

import pytest
import torch
import transformers as T

import fxsplit
from fxsplit.runtime.stage_graph import StageGraph
from tests import simdev, zoo
from tests.integrations.models import adapted, quantized_llama
from tests.support import TWO, assert_close, assert_same_step, balanced, report, split

SIZE = zoo.SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
CUT = ["model.layers.1"]


def labelled(length, rows=1):
    ids = zoo.tokens(rows, length)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < 3, -100)}


def division(model):
    return report(model)["microbatches"], report(model)["divided"]


def test_a_batch_with_too_few_samples_is_divided_along_its_tokens():
    windowed = T.MistralForCausalLM(T.MistralConfig(**SIZE, sliding_window=5, use_cache=False))
    model, reference = split(windowed, split_at=CUT, microbatches=4)
    for rows, length, divided in [(2, 23, "tokens"), (3, 18, "tokens"), (4, 19, "samples")]:
        padded = (torch.arange(length) >= 7 * torch.arange(rows)[:, None] % 9).long()
        assert_same_step(model, reference, **labelled(length, rows), attention_mask=padded)
        assert division(model) == (4, divided)


def test_packed_sequences_stay_apart_in_checkpointed_qlora():
    base = quantized_llama()
    base.gradient_checkpointing_enable()
    model, reference = balanced(adapted(base), microbatches=3)
    positions = torch.cat([torch.arange(9), torch.arange(4), torch.arange(12)])[None]
    assert_same_step(model, reference, **labelled(25), position_ids=positions)
    assert division(model) == (3, "tokens")
    assert "3 runs of tokens" in str(fxsplit.explain(model))


def test_a_pipelined_prompt_fills_the_ordinary_cache():
    model, reference = split(T.LlamaForCausalLM(T.LlamaConfig(**SIZE)).eval(), split_at=CUT, microbatches=3)
    caches = [T.DynamicCache(), T.DynamicCache()]
    for length in (17, 11, 1):
        ids = zoo.tokens(1, length)
        with torch.no_grad():
            got, want = (each(ids, past_key_values=at) for each, at in zip((model, reference), caches, strict=True))
        assert_close(got.logits, want.logits)
        assert length < 17 or division(model) == (3, "tokens")
        for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
            assert_close(ours.keys, theirs.keys)
            assert_close(ours.values, theirs.values)


def test_each_length_gets_as_many_parts_as_it_pays_for(tmp_path):
    for device in TWO:
        simdev.set_device(device, slowdown=300)
    model, reference = split(T.LlamaForCausalLM(T.LlamaConfig(**SIZE, use_cache=False)), split_at=CUT)
    assert_same_step(model, reference, **labelled(128))
    assert report(model)["divided"] == "tokens"
    fxsplit.plan(reference, example_kwargs=labelled(128), devices=TWO, split_at=CUT).save(tmp_path / "plan.json")
    assert report(fxsplit.Plan.load(tmp_path / "plan.json"))["divided"] == "tokens"
    assert_same_step(model, reference, **labelled(4))
    assert division(model) == (1, None)


@pytest.mark.parametrize("rows", [1, 4])
def test_expert_layers_stay_inside_the_pipeline(rows):
    experts = T.MixtralForCausalLM(T.MixtralConfig(**SIZE, num_local_experts=4, use_cache=False))
    # A warning would say that an op mixes samples.
    model, reference = split(experts, split_at=CUT, microbatches=3)
    assert_same_step(model, reference, **labelled(14, rows), output_router_logits=True)
    assert division(model) == (3, "tokens" if rows == 1 else "samples")
    assert report(model)["bottleneck"]["kind"] != "whole_batch"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch cannot make a generator for a simulated device")
def test_stages_with_experts_have_a_thread_each_on_the_callers_streams(monkeypatch):
    seen, run = set(), StageGraph.run

    def noting(*args):
        seen.add((threading.current_thread().name, torch.accelerator.current_stream()))
        return run(*args)

    monkeypatch.setattr(StageGraph, "run", noting)
    experts = T.MixtralForCausalLM(T.MixtralConfig(**SIZE, num_local_experts=4, attention_dropout=0.5))
    model, _ = split(experts, split_at=CUT, microbatches=2, recompute=True)
    batch, streams = labelled(6, 2), [torch.Stream(TWO[0]), torch.accelerator.current_stream(TWO[1])]
    with streams[0]:
        losses = []
        for _ in range(2):
            torch.manual_seed(0)
            losses.append(model(**batch).loss)
            losses[-1].backward()
    assert losses[0] == losses[1]
    assert seen == {(f"fxsplit {device}_0", stream) for device, stream in zip(TWO, streams, strict=True)}


class FusedHead(torch.nn.Module):
    """Its trace ends after the decoder, as it does at a trainer's Triton kernel."""

    def __init__(self):
        super().__init__()
        self.decoder = T.LlamaModel(T.LlamaConfig(**SIZE, use_cache=False))
        self.head = torch.nn.Linear(SIZE["hidden_size"], 4)

    def forward(self, input_ids):
        hidden = self.decoder(input_ids).last_hidden_state[:, :-1]
        with open(os.devnull):
            return self.head(hidden) * torch.tensor(2.0, device=hidden.device)


def test_a_decoder_is_pipelined_though_the_trace_stops_after_it():
    for device in TWO:
        simdev.set_device(device, slowdown=300)
    model, reference = split(FusedHead(), objective="time")
    for _ in range(3):
        assert_same_step(model, reference, zoo.tokens(1, 128))
    assert (report(model)["mode"], report(model)["divided"]) == ("eager", "tokens")
