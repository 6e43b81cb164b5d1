import copy

import peft
import pytest
import torch
import transformers as T

from tests import zoo
from tests.support import TWO, assert_close, assert_same_step, balanced, devices_of

LAYERS = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
METHODS = {
    "adalora": peft.AdaLoraConfig(total_step=10, init_r=4, target_r=2, **LAYERS),
    "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "vera": peft.VeraConfig(r=4, init_weights=False, **LAYERS),
}


def llama():
    size = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return T.LlamaForCausalLM(T.LlamaConfig(vocab_size=zoo.VOCAB, **size))


@pytest.mark.parametrize(("method", "when"), [("adalora", "after"), ("prompt tuning", "after"), ("vera", "before")])
def test_methods_that_reach_across_layers(method, when):
    batch, config = zoo.labelled(4, 0)[1], METHODS[method]
    if when == "before":
        model, reference = balanced(peft.get_peft_model(llama(), config))
    else:
        model, reference = (peft.get_peft_model(each, config) for each in balanced(llama(), example_kwargs=batch))
        model.load_state_dict(reference.state_dict())
    assert_same_step(model, reference, **batch)
    assert devices_of(model) == set(TWO)
    prompt = {"input_ids": batch["input_ids"].to("sim:1"), "max_new_tokens": 2, "do_sample": False}
    got = copy.deepcopy(model).eval().generate(**prompt)
    assert got.tolist() == reference.eval().generate(**prompt | {"input_ids": batch["input_ids"]}).tolist()


def test_no_cut_enters_a_layer_with_adapters():
    config = peft.LoraConfig(r=64, init_lora_weights=False, target_modules=["0"])
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)), config)
    model.add_adapter("unused", config)
    model, reference = balanced(model)
    x = torch.randn(4, 8)
    assert_same_step(model, reference, x)
    assert len(devices_of(model.base_model.model[0])) == 1
    assert_close(model.merge_and_unload()(x), reference(x))
