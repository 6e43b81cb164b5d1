"""What is streamed on devices that are really too small, and what is refused."""

import copy

import pytest
import torch
import transformers as T

import fxsplit
from tests import simdev, zoo
from tests.device_memory import cap, live_bytes
from tests.integrations.test_trainer import assert_same_updates, classified_rows, trainer_for
from tests.runtime.streaming.support import ONE, chain, loading, offloaded, on_host, size_of
from tests.support import TWO, assert_close, assert_same_state, assert_same_step, report, split


def llama():
    size = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    return T.LlamaForCausalLM(T.LlamaConfig(vocab_size=zoo.VOCAB, **size, initializer_range=0.1)).eval()


def test_nothing_is_streamed_if_all_fits():
    model, reference = offloaded(chain(depth=4), share=10)
    assert_same_step(model, reference, torch.randn(4, 256))
    assert not on_host(model)


@torch.no_grad()
def test_a_refusal_offers_the_option_with_its_cost():
    cap(ONE, 0.6 * size_of(model := chain()))
    with pytest.raises(fxsplit.DoesNotFitError, match=r"offload=True it would run.* a step"):
        fxsplit.compile(model, devices=ONE)(torch.randn(4, 256))


@torch.no_grad()
def test_the_device_keeps_what_it_has_room_for_and_a_saved_plan_does_the_same(tmp_path):
    model, reference = offloaded(chain(depth=24))
    x = torch.randn(4, 256)
    fxsplit.plan(model, devices=ONE, offload=True, example_args=(x,)).save(tmp_path / "plan.json")
    fxsplit.compile(model, plan=tmp_path / "plan.json")
    with loading(0.4 * size_of(model)):
        assert_close(model(x), reference(x))
    assert 10 <= len(on_host(model)) <= 14
    assert on_host(model) == {f"{name}.weight" for name in report(model)["stages"][0]["streamed"]}


@pytest.mark.parametrize("devices", [ONE, TWO], ids=len)
def test_every_weight_trains_within_the_predicted_memory(devices):
    model, reference = offloaded(chain(depth=16), devices, share=0.9)
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (model, reference)]
    for step in range(3):
        if step == 1:
            before = {each: live_bytes(each) for each in devices}
            [torch.accelerator.reset_peak_memory_stats(each) for each in devices]
        for _ in range(2):
            assert_same_step(model, reference, torch.randn(8, 256))
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            optimizer.step(), optimizer.zero_grad()
    assert_same_state(model, reference)
    for device, predicted in report(model)["peak_bytes"].items():
        assert torch.accelerator.max_memory_allocated(device) - before[device] <= predicted


@torch.no_grad()
def test_a_pipeline_under_autocast_holds_no_cast_of_a_streamed_weight():
    model, reference = offloaded(chain(depth=48), TWO, share=0.3, split_at=[48], microbatches=2)
    x, refusals = torch.randn(4, 256, device="sim:0"), [simdev.usage(each).refusals for each in TWO]
    with torch.autocast("sim", torch.bfloat16):
        got = model(x)
    assert_close(got.float(), reference(x.cpu()), tolerance=0.05)
    assert report(model)["microbatches"] == 2
    assert [simdev.usage(each).refusals for each in TWO] == refusals


@torch.no_grad()
def test_a_weight_may_be_changed_as_soon_as_a_call_returns():
    model, reference = offloaded(chain())
    x = torch.randn(4, 256, device="sim:0")
    model(x)
    for parameter in (*model.parameters(), *reference.parameters()):
        parameter.data.mul_(1.5)
    assert_close(model(x), reference(x.cpu()))


@pytest.mark.filterwarnings("error:You are calling .generate")
def test_generate():
    model, reference = offloaded(llama(), share=0.7)
    ids = zoo.tokens(2, 6)
    with loading(3 * 0.3 * size_of(model)):
        got = model.generate(ids.to("sim:0"), max_new_tokens=3, min_new_tokens=3)
    assert got.tolist() == reference.generate(ids, max_new_tokens=3, min_new_tokens=3).tolist()


def test_the_cpu_computes_a_token_faster_than_a_slow_link_brings_its_weights():
    simdev.set_link(0, "cpu", bytes_per_s=1e7, latency_s=1e-6)
    model, reference = llama(), llama()
    reference.load_state_dict(model.state_dict())
    cap(ONE, 0.7 * size_of(model))
    fxsplit.compile(model, devices=["sim:0", "cpu"], offload=True)
    ids = zoo.tokens(1, 6)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, reference)))
    assert report(model)["offload"] is None


def test_a_host_that_is_too_small_is_named_and_the_model_stays_usable():
    model, reference = offloaded(chain(), max_memory={"cpu": "1MiB"})
    with pytest.raises(fxsplit.DoesNotFitError, match=r'on the host.*max_memory\["cpu"\]'):
        model(torch.randn(4, 256))
    assert_same_step(fxsplit.restore(model), reference, torch.randn(4, 256))


@pytest.mark.usefixtures("streaming_everything")
def test_trainer_trains_saves_and_resumes(tmp_path):
    rows, start = classified_rows(), zoo.bert_classifier()
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer_for(reference := copy.deepcopy(start), tmp_path / "plain", rows, **settings).train()
    for resume in (None, str(tmp_path / "checkpoint-1")):
        model, _ = split(copy.deepcopy(start), ONE, offload=True)
        trainer_for(model, tmp_path, rows, **settings).train(resume_from_checkpoint=resume)
        assert on_host(model)
        assert_same_updates(model, reference, start, 1e-2)
