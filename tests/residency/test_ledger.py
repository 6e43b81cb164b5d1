"""Calls share the devices with other threads, other models and other processes."""

import concurrent.futures
import copy
import gc
import threading

import pytest
import torch
import transformers as T
from torch import nn

import fxsplit
from tests import simdev, zoo
from tests.device_memory import cap
from tests.support import TWO, assert_close, assert_same_step, devices_of, report, split

GREEDY = {"use_cache": True, "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


def chain(width, depth):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def weights_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def refusals():
    return [simdev.usage(device).refusals for device in TWO]


@pytest.mark.parametrize("neighbour", ["another process", "a tensor"])
def test_a_model_moves_away_from_a_neighbour_and_comes_back(neighbour):
    (model, reference), x = split(chain(128, 4), objective="memory"), torch.randn(64, 128)
    cap(TWO, 8 << 20)
    assert_same_step(model, reference, x)
    stages, before = report(model)["stages"], refusals()
    for _ in range(2):
        if neighbour == "a tensor":
            free_bytes = torch.accelerator.get_memory_info(1)[1] - torch.accelerator.memory_allocated(1)
            taken = torch.empty(free_bytes - 2000, dtype=torch.uint8, device="sim:1")
        else:
            taken = cap(["sim:1"], 2000)
        assert_same_step(model, reference, x)
        assert report(model)["stages"] != stages
        del taken
        if neighbour == "another process":
            cap(TWO, 8 << 20)
        for _ in range(4):
            assert_same_step(model, reference, x)
        assert report(model)["stages"] == stages
    assert refusals() == before


class Crowding(T.LogitsProcessor):
    """Takes the memory of ``device`` after the second token, once."""

    def __init__(self, device):
        self.device, self.tokens = device, 0

    def __call__(self, ids, scores):
        self.tokens += 1
        if self.tokens == 2:
            cap([self.device], 0)
        return scores


def test_a_decoding_step_that_runs_out_of_memory_is_repeated():
    (model, reference), prompt = split(zoo.llama().eval(), objective="memory"), zoo.tokens(2, 6)
    with pytest.warns(UserWarning, match="tries the call again"):
        got = model.generate(prompt, logits_processor=[Crowding("sim:1")], **GREEDY)
    assert got.tolist() == reference.generate(prompt, **GREEDY).tolist()


def test_an_eager_decoding_step_is_not_repeated_and_the_next_answer_fits():
    (model, reference), prompt = split(zoo.llama().eval(), objective="memory", mode="eager"), zoo.tokens(2, 6)
    with pytest.raises(fxsplit.DoesNotFitError, match="not repeated"):
        model.generate(prompt, logits_processor=[Crowding("sim:1")], **GREEDY)
    assert model.generate(prompt, **GREEDY).tolist() == reference.generate(prompt, **GREEDY).tolist()


def test_the_plan_leaves_generate_room_for_the_logits():
    config = T.LlamaConfig(**zoo.SMALL | {"vocab_size": 16_000, "num_hidden_layers": 1})
    model, prompt = T.LlamaForCausalLM(config).eval(), zoo.tokens(4, 4).to("sim:0")
    logits_bytes = 4 * 4 * 16_000 * 4  # Prompts, beams, vocabulary, float32.
    cap(["sim:0"], 7 * logits_bytes)
    simdev.set_device(1, slowdown=50)
    before = refusals()
    fxsplit.compile(model, devices=TWO).generate(prompt, num_beams=4, max_new_tokens=3, pad_token_id=0)
    assert refusals() == before


@torch.no_grad()
def test_threads_take_turns_where_only_one_call_fits():
    reference, x = chain(256, 16).requires_grad_(False), torch.randn(4, 256)
    cap(["sim:0"], weights_bytes(reference) / 2)
    model, before = fxsplit.compile(copy.deepcopy(reference), devices="sim:0", offload=True), refusals()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result in pool.map(model, [x] * 24):
            assert_close(result, reference(x))
    assert refusals() == before


def test_threads_run_together_where_both_calls_fit():
    model, x, both = fxsplit.compile(chain(8, 2), devices=TWO, split_at=[2]), torch.randn(4, 8), threading.Barrier(2)
    want = model(x)
    model[2].register_forward_pre_hook(lambda *_: [both.wait(30), None][1])
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(model, [x, x]):
            assert_close(result, want)


@torch.no_grad()
def test_a_dropped_model_makes_room_for_the_next():
    cap(TWO, 0.75 * weights_bytes(chain(256, 8)))
    gc.disable()
    try:
        for _ in range(2):
            model = fxsplit.compile(chain(256, 8), devices=TWO)
            model(torch.randn(2, 256))
            assert devices_of(model) == set(TWO)
            del model
    finally:
        gc.enable()
