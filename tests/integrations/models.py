"""Adapted and quantized versions of the small Llama."""

import tempfile

import peft
import tokenizers
import torch
import transformers as T

from tests import zoo


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(zoo.VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2", model_max_length=16)


def adapted(model):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def quantized_llama():
    settings = {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.float32,
    }
    config = T.BitsAndBytesConfig(load_in_4bit=True, **settings)
    with tempfile.TemporaryDirectory() as folder:
        zoo.llama().save_pretrained(folder)
        return T.LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").train()
