"""The jobs that real_size.py measures: a model with random weights, one step as a user writes it, and the cards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers
import peft
import torch
import torch.nn.functional as F
import torchvision
import transformers as T

from examples.style_transfer import STYLE_LAYERS, StyleLoss

Step = Callable[[Any, str], None]


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        is_serial: Each token needs the one before, so the limit is one card's time.
        memory_bytes: Of each card, instead of its own.
    """

    title: str
    build: Callable[[], Any]
    run: Step
    cards: list[str]
    is_serial: bool = False
    memory_bytes: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


def llama(width: int, inner: int, layers: int, heads: int) -> Any:
    config = T.LlamaConfig(
        vocab_size=32000,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    return T.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


llama_1b = partial(llama, 2048, 8192, 16, 32)
llama_3b = partial(llama, 3072, 8192, 28, 24)
llama_8b = partial(llama, 4096, 14336, 32, 32)


def lora_8b() -> Any:
    model = llama_8b()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, adapter).train()


def bert(**size: int) -> Any:
    return T.BertForSequenceClassification(T.BertConfig(**size))


bert_large = partial(bert, hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16)


def training(rows: int, length: int, *, classes: int | None = None, autocast: bool = False) -> Step:
    """Forward and backward. The batch comes from the host, and the loss is read."""

    def run(model: Any, device: str) -> None:
        model.zero_grad()
        tokens = torch.randint(1000, (rows, length)).to(device)
        labels = torch.randint(classes, (rows,)).to(device) if classes else tokens
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        loss.item()

    return run


def classifying(rows: int, model: Any, device: str) -> None:
    model.zero_grad()
    images, labels = torch.empty(rows, 3, 224, 224, device=device), torch.zeros(rows, dtype=torch.long, device=device)
    F.cross_entropy(model(images), labels).backward()


def style_network() -> Any:
    layers = list(torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])[: STYLE_LAYERS[-1] + 1])
    for position in reversed(STYLE_LAYERS):
        layers.insert(position + 1, loss := StyleLoss(1.0))
        del loss.target
        loss.register_buffer("target", torch.ones(2 * [layers[position - 1].out_channels]))
        loss.mode = "compare"
    return torch.nn.Sequential(*layers).requires_grad_(False).eval()


def painting(model: Any, device: str) -> None:
    model(torch.empty(1, 3, 2048, 2048, device=device, requires_grad=True))
    loss = sum(layer.loss.to(device) for layer in model if isinstance(layer, StyleLoss))
    loss.backward()
    loss.item()


def video_transformer() -> Any:
    return diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30).bfloat16().eval()


@torch.no_grad()
def denoising(model: Any, device: str) -> None:
    shapes = (1, 16, 13, 60, 104), (1, 512, 4096)
    latents, prompt = (torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    model(latents, torch.tensor([500]).to(device), prompt, return_dict=False)


def generating(prompt: int, new: int) -> Step:
    def run(model: Any, device: str) -> None:
        tokens = torch.randint(3, 1000, (1, prompt)).to(device)
        model.eval().generate(tokens, max_new_tokens=new, min_new_tokens=new, do_sample=False, pad_token_id=0)

    return run


offloaded = partial(Job, cards=["rtx3060"], memory_bytes=8 << 30, options={"offload": True})
JOBS = {
    "lora_one_sequence": Job("LoRA on 8B, 1 x 4,096 tokens\ntwo RTX 3060", lora_8b, training(1, 4096), ["rtx3060"] * 2),
    "full_one_sequence": Job(
        "Training 1B, 1 x 4,096 tokens\ntwo RTX 3090", llama_1b, training(1, 4096), ["rtx3090"] * 2
    ),
    "prompt": Job("A prompt of 4,096 tokens, 8B\ntwo RTX 3060", llama_8b, generating(4096, 1), ["rtx3060"] * 2),
    "lora_batch": Job(
        "LoRA on 8B, 8 x 512 tokens\nRTX 3090 and 3060", lora_8b, training(8, 512), ["rtx3090", "rtx3060"]
    ),
    "bert": Job("BERT-base, 32 x 128 tokens\ntwo Titan Xp", bert, training(32, 128, classes=2), ["titanxp"] * 2),
    "bert_fast_cards": Job(
        "BERT-large, 32 x 256 tokens\ntwo RTX 4090",
        bert_large,
        training(32, 256, classes=2, autocast=True),
        ["rtx4090"] * 2,
    ),
    "batch_norm": Job(
        "ResNet-50, 64 images\ntwo Titan Xp", torchvision.models.resnet50, partial(classifying, 64), ["titanxp"] * 2
    ),
    "batch_norm_four": Job(
        "ResNet-50, 256 images\ntwo RTX 3090, two 3060",
        torchvision.models.resnet50,
        partial(classifying, 256),
        ["rtx3090", "rtx3060"] * 2,
    ),
    "style_transfer": Job("Style transfer, 2,048 x 2,048\nfour Titan Xp", style_network, painting, ["titanxp"] * 4),
    "video": Job(
        "A video, 20,000 tokens\ntwo RTX 3090, one 3060",
        video_transformer,
        denoising,
        ["rtx3090", "rtx3090", "rtx3060"],
    ),
    "decode": Job(
        "Decoding 64 tokens, 3B\ntwo RTX 4090, 4 GiB each",
        llama_3b,
        generating(16, 64),
        ["rtx4090"] * 2,
        is_serial=True,
        memory_bytes=4 << 30,
    ),
    "offload_prompt": offloaded("A prompt of 2,048 tokens, 8B\none RTX 3060, 8 GiB", llama_8b, generating(2048, 1)),
    "offload_lora": offloaded("LoRA on 8B, 1 x 2,048 tokens\none RTX 3060, 8 GiB", lora_8b, training(1, 2048)),
}
