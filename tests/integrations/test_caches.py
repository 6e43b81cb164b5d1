"""A split model's KV cache is the one that the unsplit model would give."""

import copy
import inspect

import pytest
import torch
import transformers as T

import fxsplit
from tests import zoo
from tests.support import assert_close, assert_same_state, report, split

CACHE = "cache" if "cache" in inspect.signature(T.LlamaForCausalLM.forward).parameters else "past_key_values"


def llama(**options):
    torch.manual_seed(0)
    config = T.LlamaConfig(**zoo.SMALL | {"num_hidden_layers": 2}, num_key_value_heads=2)
    return split(T.LlamaForCausalLM(config), split_at=["model.layers.1"], **options)


def stacked(cache):
    return torch.stack([each.cpu() for layer in cache.layers for each in (layer.keys, layer.values)])


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_gradients_flow_through_the_cache_of_a_training_call(mode):
    model, reference = llama(mode=mode, microbatches=2)
    ids, caches = zoo.tokens(2, 6), []
    for each in (model, reference):
        first = each(ids[:, :4], labels=ids[:, :4])
        caches.append(copy.copy(cache := first.past_key_values))
        assert type(cache) is T.DynamicCache
        (first.loss + each(ids[:, 4:], **{CACHE: cache}).logits.square().mean()).backward()
    assert_close(*map(stacked, caches))
    assert [type(each) for each in caches[0].layers] == [type(each) for each in caches[1].layers]
    assert_same_state(model, reference)


def test_a_cache_that_nobody_reads_costs_a_training_step_nothing():
    model, _ = llama(microbatches=2)
    ids, graphs = zoo.tokens(2, 6), []
    for settings in ({"use_cache": False}, {}):
        model(ids, labels=ids, **settings).loss.backward()
        assert (report(model)["mode"], report(model)["microbatches"]) == ("graph", 2)
        graphs.append(fxsplit.graph_module(model).graph)
    assert len(graphs[1].nodes) <= len(graphs[0].nodes)


def test_a_cache_that_is_read_late_has_its_calls_dropout_and_never_other_weights():
    config = T.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, vocab_size=zoo.SMALL["vocab_size"], bos_token_id=1, eos_token_id=2
    )
    model, _ = split(T.GPT2LMHeadModel(config), split_at=["transformer.h.1"], microbatches=2)
    ids, caches = zoo.tokens(2, 6), []
    for settings in ({"use_cache": True}, {}, {}, {}):
        torch.manual_seed(0)
        caches.append(model(ids, **settings).past_key_values)
    torch.manual_seed(1)
    assert_close(stacked(caches[1]), stacked(caches[0]))
    weight = model.transformer.h[0].mlp.c_fc.weight
    for cache, changed in zip(caches[2:], (weight.data, weight.detach()), strict=True):
        changed.mul_(2)
        with pytest.raises(fxsplit.FxsplitError, match="use_cache=True"):
            stacked(cache)


def test_the_gradient_of_a_cache_is_whole_or_refused():
    (model, reference), ids = llama(microbatches=2), zoo.tokens(2, 6)

    def gradient(each, way, **settings):
        first, seen = each(ids[:, :4], labels=ids[:, :4], **settings), []
        keys, loss = first.past_key_values.layers[0].keys, first.loss
        if way == "grad":
            return torch.autograd.grad(loss + keys.square().sum().to(loss.device), keys)[0]
        keys.retain_grad() if way == "retain" else keys.register_hook(seen.append)
        loss.backward()
        return keys.grad if way == "retain" else seen[0]

    for way in ("retain", "hook", "grad"):
        assert_close(gradient(model, way, use_cache=True), gradient(reference, way))
        with pytest.raises(fxsplit.FxsplitError, match="use_cache=True"):
            gradient(model, way)


@pytest.mark.parametrize("made", ["by the model", "beforehand", "beforehand, and viewed"])
@torch.no_grad()
def test_a_static_cache_keeps_its_tensors(made):
    model, reference = llama(mode="graph")
    ids, logits = zoo.tokens(1, 6), []
    for each, device in ((model.eval(), "sim:0"), (reference.eval(), "cpu")):
        cache = T.StaticCache(each.config, max_cache_len=8)
        if made == "by the model":
            each(ids[:, :2], **{CACHE: cache})
        else:
            cache.early_initialization(1, 2, each.config.head_dim, torch.float32, device)
        kept = [layer.values[0] if "viewed" in made else layer.values for layer in cache.layers]
        each(ids[:, 2:4], **{CACHE: cache})
        assert "viewed" in made or all(layer.values is at for layer, at in zip(cache.layers, kept, strict=True))
        for values in kept:
            values[..., 1, :] = 1
        logits.append(each(ids[:, 4:], **{CACHE: cache}).logits)
    assert_close(*logits)


@torch.no_grad()
def test_a_caches_methods_take_tensors_from_any_device():
    model, reference = llama()
    ids, caches = zoo.tokens(3, 4), []
    for each, device in ((model.eval(), "sim:0"), (reference.eval(), "cpu")):
        caches.append(cache := each(ids).past_key_values)
        cache.batch_select_indices(torch.tensor([2, 0], device=device))
        cache.reorder_cache(torch.tensor([1, 0], device=device))
        extra = torch.ones(2, 2, 1, each.config.head_dim, device=device)
        for layer in range(2):
            cache.update(extra, extra, layer)
    assert_close(*map(stacked, caches))


@pytest.mark.parametrize("disabled", ["", "model"])
@pytest.mark.parametrize("enabled", [("model", ""), ("", "model")])
def test_repeated_gradient_hooks_act_as_if_all_were_kept(enabled, disabled):
    model, _ = llama(mode="eager")
    for path in enabled:
        model.requires_grad_(False).get_submodule(path).enable_input_require_grads()
    model(zoo.tokens(1, 4))
    model.get_submodule(disabled).disable_input_require_grads()
    assert model(zoo.tokens(1, 4)).logits.requires_grad


def test_a_gradient_hook_that_is_added_at_every_step_changes_nothing():
    model, _ = llama(mode="eager")
    tables = []
    for _ in range(3):
        model.enable_input_require_grads()
        model(zoo.tokens(1, 4))
        tables.append(dict(model.get_input_embeddings()._forward_hooks))
    assert tables[0] == tables[1] == tables[2]
