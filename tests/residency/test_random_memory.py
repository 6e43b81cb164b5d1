"""Random calls of a model on devices that are barely large enough never meet the devices' own error."""

import gc

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import simdev
from tests.support import TWO

pytestmark = pytest.mark.filterwarnings("ignore:.*(mix samples|runs the model eagerly)")
WIDTH, VOCAB = 32, 128


class Tagger(nn.Module):
    """Three blocks between an embedding and a loss, with a skip around them all."""

    def __init__(self, block):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.Sequential(block(), block(), block())
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        logits = self.head(self.blocks(hidden) + hidden)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Dropout(), nn.Linear(8 * WIDTH, WIDTH))


class Checkpointed(Wide):
    def forward(self, x):
        return x + checkpoint(super().forward, x, use_reentrant=False)


class Branching(Wide):
    def forward(self, x):
        return super().forward(x) if x.abs().sum() > 0 else x


class Attending(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = super().forward(x).chunk(3, -1)
        return (query @ key.mT).softmax(-1) @ value


class Convolving(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True))

    def forward(self, x):
        return super().forward(x.mT).mT


def llama():
    size = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**size, vocab_size=VOCAB, num_key_value_heads=1, pad_token_id=0)
    return transformers.LlamaForCausalLM(config)


def backward(model, tokens):
    model.train()(input_ids=tokens, labels=tokens)["loss"].backward()


def train_step(model, tokens):
    fxsplit.train_step(model.train(), input_ids=tokens, labels=tokens)


def two_views(model, tokens):
    sum(model.train()(input_ids=tokens, labels=tokens)["loss"] for _ in range(2)).backward()


def in_half_precision(model, tokens):
    with torch.autocast("sim", torch.bfloat16):
        loss = model.train()(input_ids=tokens, labels=tokens)["loss"]
    loss.backward()


@torch.no_grad()
def evaluate(model, tokens):
    model.eval()(input_ids=tokens, labels=tokens)


def generate(model, tokens):
    if not hasattr(model, "generate"):
        return evaluate(model, tokens)
    return model.eval().generate(tokens[:, :8], max_new_tokens=24, min_new_tokens=24, do_sample=False)


MODELS = st.sampled_from([Wide, Checkpointed, Branching, Attending, Convolving, llama])
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "objective": st.just("memory"),
        "microbatches": st.sampled_from([1, 2, 8]),
        "recompute": st.booleans(),
    },
)
#: What is called, on which shape, and whether the optimizer steps afterwards. If not, gradients accumulate.
CALLS = st.tuples(
    st.sampled_from([backward, train_step, two_views, in_half_precision, evaluate, generate]),
    st.sampled_from([(8, 32), (16, 64), (3, 192), (1, 256)]),
    st.booleans(),
)


def check(kind, options, calls, home, free_bytes):
    """After a refusal, the devices get only as much more as it asks for. So most calls run with nothing to spare."""
    gc.collect()
    batches = [torch.randint(3, VOCAB, shape).to(home) for _, shape, _ in calls]
    limits = [torch.accelerator.memory_allocated(device) + free for device, free in zip(TWO, free_bytes, strict=True)]
    model = fxsplit.compile(kind() if kind is llama else Tagger(kind), devices=TWO, **options)
    optimizer, refusals = torch.optim.AdamW(model.parameters()), [simdev.usage(device).refusals for device in TWO]
    for (call, _, steps), tokens in zip(calls, batches, strict=True):
        for _ in range(12):
            for device, limit in zip(TWO, limits, strict=True):
                simdev.set_device(device, memory=limit)
            try:
                call(model, tokens)
                break
            except fxsplit.DoesNotFitError as error:
                more_bytes = error.needed_bytes - error.available_bytes
                short = [device for device in TWO if f"more on {device}" in str(error)] or TWO
                limits = [
                    limit + int(1.1 * more_bytes / len(short) + 8192) * (device in short)
                    for device, limit in zip(TWO, limits, strict=True)
                ]
            finally:
                assert [simdev.usage(device).refusals for device in TWO] == refusals
        else:
            pytest.fail("It was given all that it asked for, and still does not fit.")
        if steps:
            optimizer.step(), optimizer.zero_grad()


@settings(max_examples=6)
@example(Wide, {"recompute": True, "microbatches": 2}, [(backward, (3, 192), False)], "cpu", (500_000, 500_000))
@given(
    MODELS,
    OPTIONS,
    st.lists(CALLS, min_size=2, max_size=4),
    st.sampled_from(["cpu", *TWO]),
    st.tuples(*[st.integers(200_000, 2_000_000)] * 2),
)
def test_a_call_that_is_admitted_fits(kind, options, calls, home, free_bytes):
    check(kind, options, calls, home, free_bytes)
