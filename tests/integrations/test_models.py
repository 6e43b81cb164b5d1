import copy

import accelerate
import peft
import pytest
import torch
import transformers as T

import fxsplit
from tests import zoo
from tests.device_memory import live_bytes
from tests.integrations.models import adapted, quantized_llama
from tests.recipes import run_recipe
from tests.support import TWO, assert_close, assert_same_step, balanced, devices_of, report


def batch():
    return zoo.labelled(4, 0)[1]


def test_hub_kernels_are_off_while_a_loaded_model_is_split(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    model, reference = (T.LlamaForCausalLM.from_pretrained(tmp_path).train() for _ in range(2))
    if not model.use_kernels:
        pytest.skip("this transformers does not turn them on by default")
    for each in (model, reference):
        each.model.norm.forward = torch.tanh
    fxsplit.compile(model, devices=TWO, objective="memory")
    assert_same_step(model, reference, **batch())
    # With kernels on, these would ask the hub for those of the first weight's device.
    assert not model.eval().train().use_kernels
    assert_same_step(model, reference, **batch())
    assert report(model)["mode"] == "graph"
    assert fxsplit.restore(model, "cpu").eval().use_kernels
    assert vars(model).keys() == vars(reference).keys()


def test_resized_embeddings_stay_tied_and_are_saved(tmp_path):
    model, reference = balanced(zoo.gpt2())
    assert_same_step(model, reference, **batch())
    for each in (model, reference):
        each.resize_token_embeddings(120, mean_resizing=False)
        each.zero_grad()
    reference.load_state_dict(model.state_dict())
    assert_same_step(model, reference, **batch())
    assert model.lm_head.weight is model.transformer.wte.weight
    model.save_pretrained(tmp_path)
    saved = T.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    assert all(saved[name].equal(weight) for name, weight in reference.state_dict().items())


def test_a_decorated_class_loads_through_from_pretrained(tmp_path):
    reference = zoo.llama().eval()
    reference.save_pretrained(tmp_path)
    model = run_recipe("huggingface.md", "Your own subclass", name=tmp_path)["model"]
    assert_same_step(model, reference, **batch())
    assert devices_of(model) == set(TWO)


def test_lora_can_be_added_after_compiling_saved_loaded_and_merged(tmp_path):
    base, plain = balanced(zoo.llama(), microbatches=2)
    assert_same_step(base, plain, **batch())
    for each in (base, plain):
        each.zero_grad()
    reference = adapted(copy.deepcopy(plain))
    reference.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True, torch_device="cpu")
    assert_same_step(model, reference, **batch())
    assert (report(model)["mode"], report(model)["microbatches"]) == ("graph", 2)

    inputs, merged = batch(), model.merge_and_unload()
    assert_close(merged(**inputs).logits, reference(**inputs).logits)
    merged.load_adapter(tmp_path)
    assert (
        merged.model.layers[2].mlp.down_proj.lora_A.default.weight.device
        == merged.model.layers[2].mlp.down_proj.weight.device
    )


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_checkpointing_of_both_kinds_saves_memory(mode):
    def kept_bytes(**checkpointing):
        model = zoo.llama()
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        model, reference = balanced(model, mode=mode, microbatches=2)
        assert_same_step(model, reference, **inputs)
        before = sum(map(live_bytes, range(2)))
        output = model(**inputs)
        kept = sum(map(torch.accelerator.memory_allocated, range(2))) - before
        output.loss.backward()
        return kept

    inputs = batch()
    assert max(kept_bytes(use_reentrant=True), kept_bytes(use_reentrant=False)) < kept_bytes() / 2


def test_quantized_layers_move_with_their_scales_and_count_as_packed():
    model, reference = balanced(adapted(quantized_llama()), microbatches=2)
    assert_same_step(model, reference, **batch())
    packed = [each for each in model.parameters() if hasattr(each, "quant_state")]
    assert {str(each.device) for each in packed} == set(TWO)
    assert all(each.quant_state.state2.absmax.device == each.device for each in packed)
    plain, _ = balanced(adapted(zoo.llama()), microbatches=2, example_kwargs=batch())
    saved_bytes = sum(report(plain)["peak_bytes"].values()) - sum(report(model)["peak_bytes"].values())
    assert saved_bytes > 5 * sum(each.nbytes for each in packed)
    fxsplit.restore(model)
    assert_same_step(model, reference, **batch())


@torch.no_grad()
@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_8_bit_layers_run_split_and_planning_leaves_them_whole(threshold, tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    config, tokens = T.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold), zoo.tokens(4, 8)
    model = T.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    with torch.compiler.set_stance("force_eager"):
        fxsplit.plan(model, devices=TWO, example_args=(tokens,))
        want = model(tokens).logits
        fxsplit.compile(model, devices=TWO, objective="memory")
        assert_close(model(tokens).logits, want, tolerance=0.02)
    assert (devices_of(model), report(model)["mode"]) == (set(TWO), "graph")


@pytest.mark.parametrize("build", [zoo.llama, zoo.bert_classifier])
def test_attention_without_padding_stays_free_of_masks(build):
    model, _ = balanced(build())
    model(input_ids=zoo.tokens(2, 6))
    attention = fxsplit.graph_module(model).graph.find_nodes(
        op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default
    )
    assert len(attention) == 3
    assert all(node.args[3:4] in ((), (None,)) and "attn_mask" not in node.kwargs for node in attention)


def test_a_device_map_is_taken_over():
    reference = zoo.llama()
    model = accelerate.dispatch_model(copy.deepcopy(reference), {"model": "sim:2", "lm_head": "sim:3"})
    fxsplit.compile(model, devices=TWO, objective="memory")
    assert_same_step(model, reference, **batch())
    assert (devices_of(model), report(model)["mode"]) == (set(TWO), "graph")
    assert model.hf_device_map["lm_head"] == model.lm_head.weight.device


def test_an_offloaded_model_is_refused_by_name():
    model = accelerate.cpu_offload(zoo.llama(), "sim:0")
    with pytest.raises(fxsplit.FxsplitError, match="offloaded by accelerate"):
        fxsplit.compile(model, devices=TWO)
