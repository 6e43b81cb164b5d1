"""A model whose weights are all streamed does what the unsplit one does."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import zoo
from tests.device_memory import live_bytes
from tests.integrations.models import adapted, quantized_llama
from tests.random_models import MIXING, SEPARATE, WIDTH, models
from tests.runtime.streaming.support import ONE, chain, on_host
from tests.support import TWO, assert_close, assert_same_state, assert_same_step, report, split

pytestmark = [
    pytest.mark.usefixtures("streaming_everything"),
    pytest.mark.filterwarnings("ignore:.*(mix samples|nothing to run)"),
]
MODES = pytest.mark.parametrize("mode", ["graph", "eager"])


def streamed(model, devices=ONE, **options):
    return split(model, devices, offload=True, **options)


@settings(max_examples=5)
@given(models(SEPARATE + MIXING), st.sampled_from(["graph", "eager"]), st.integers(1, 3), st.booleans())
def test_any_cut_of_any_graph(drawn, mode, count, recompute):
    model, cuts = drawn
    model, reference = streamed(model, TWO, split_at=cuts[:1], mode=mode, microbatches=count, recompute=recompute)
    for rows in (WIDTH, 4):
        assert_same_step(model, reference, torch.randn(rows, WIDTH))
    assert on_host(model) == {name for name, each in model.named_parameters() if each.dim() > 1}


@pytest.mark.parametrize(("name", "mode"), [("vgg11", "graph"), ("llama_checkpointed", "eager"), ("TiedLSTM", "auto")])
def test_training_and_inference(name, mode):
    build, make_inputs, _ = zoo.MODELS[name]
    model, reference = streamed(build(), TWO if mode == "graph" else ONE, mode=mode, microbatches=2)
    args, kwargs = make_inputs(4, 0)
    assert_same_step(model, reference, *args, device="sim:0", **kwargs)
    assert on_host(model)
    with torch.inference_mode():
        assert_same_step(model.eval(), reference.eval(), *args, **kwargs)


@MODES
def test_qlora(mode):
    model, reference = streamed(adapted(quantized_llama()), mode=mode)
    for _ in range(2):
        assert_same_step(model, reference, **zoo.labelled(2, 0)[1])
    assert any(type(model.get_parameter(name)).__name__ == "Params4bit" for name in on_host(model))


def test_adapters_that_are_added_later_leave_their_layers_streamed():
    model, reference = streamed(zoo.llama())
    batch = zoo.labelled(2, 0)[1]
    with torch.no_grad():
        model(**batch)
    before, model, reference = len(on_host(model)), adapted(model), adapted(reference)
    reference.load_state_dict(model.state_dict())
    assert_same_step(model, reference, **batch)
    assert len(on_host(model)) >= before


@MODES
def test_autocast(mode):
    model, reference = streamed(chain(32, 3), mode=mode)
    x = torch.randn(4, 32, device="sim:0")
    with torch.autocast("sim", torch.bfloat16):
        got, want = model(x), reference.to("sim:0")(x)
    assert_close(got, want)
    got.sum().backward(), want.sum().backward()
    assert_same_state(model, reference)


def test_train_step():
    model, reference = streamed(zoo.gpt2(), TWO, split_at=["transformer.h.1"], microbatches=2)
    batch = zoo.labelled(4, 0)[1]
    (want := reference(**batch).loss).backward()
    assert_close(fxsplit.train_step(model, **batch), want)
    assert_same_state(model, reference)


def test_one_sequence_divided_along_its_tokens():
    model, reference = streamed(zoo.llama(), TWO, split_at=["model.layers.1"], microbatches=2)
    ids = zoo.tokens(1, 12)
    assert_same_step(model, reference, input_ids=ids, labels=ids)
    assert report(model)["microbatches"] == 2


@MODES
def test_two_calls_before_one_backward_and_a_gradient_penalty(mode):
    model, reference = streamed(chain(8, 3), mode=mode)
    x = torch.randn(4, 8, requires_grad=True)
    for each in (model, reference):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        (slope.square().sum() + each(2 * x).sum()).backward()
    assert_same_state(model, reference)


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.weight, self.use = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8)), use

    def forward(self, x):
        return self.use(self.first(x), self.weight)


def clamping(h, weight):
    with torch.no_grad():
        weight.clamp_(-0.5, 0.5)
    return h @ weight


def renormalizing(h, weight):
    weight.data = F.normalize(weight.data)
    return h @ weight


USES = {
    "a view as the result": lambda h, weight: (h, weight.t()[:2]),
    "slices": lambda h, weight: sum(h[:, :4] @ part for part in weight.chunk(2)),
    "indexed": lambda h, weight: h * weight[h.argmax(1)],
    "its device": lambda h, weight: h @ weight + torch.ones(8, device=weight.device),
    "a value": lambda h, weight: h * weight.abs().max().item(),
    "checkpointed": lambda h, weight: checkpoint(F.linear, h, weight, use_reentrant=False),
    "checkpointed reentrantly": lambda h, weight: checkpoint(lambda h: h @ weight, h, use_reentrant=True),
    "max_norm": lambda h, weight: F.embedding(h.argmax(1), weight, max_norm=1.0) * h,
    "clamping": clamping,
    "renormalizing": renormalizing,
}


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.parametrize("use", USES)
def test_ways_to_use_a_weight(use, mode):
    model, reference = streamed(Using(USES[use]), mode=mode)
    for _ in range(2):
        x = torch.randn(4, 8)
        for each in (model, reference):
            each.zero_grad()
            outputs = each(x)
            sum(part.square().sum() for part in outputs).backward()
        assert_same_state(model, reference)


def test_a_step_between_forward_and_backward_is_an_error_as_it_is_unsplit():
    model, _ = streamed(chain(8, 2))
    loss = model(torch.randn(4, 8)).sum()
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_that_fails_leaves_nothing_on_the_device():
    model, reference = streamed(Using(lambda h, weight: h @ weight[: int(h.size(0) == 4) * 8]), mode="eager")
    assert_same_step(model, reference, torch.randn(4, 8))
    before = live_bytes(0)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.randn(3, 8))
    assert torch.accelerator.memory_allocated(0) == before
    assert_same_step(model, reference, torch.randn(4, 8))


def test_copies_casts_and_the_other_functions(tmp_path):
    model, reference = streamed(chain(8, 3))
    x = torch.randn(4, 8)
    assert_same_step(model, reference, x)
    assert fxsplit.verify(model, x)
    for each in (fxsplit.graph_module(model), reference):
        each(x).sum().backward()
    assert_same_state(model, reference)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(twin(x), reference(x))
        assert on_host(twin) == on_host(model)
    assert_close(model[0](x), reference[0](x))
    assert_same_step(model.double(), reference.double(), x.double())
    assert_same_step(fxsplit.restore(model, "sim:1"), reference, x.double(), device="sim:1")


def test_a_failure_to_pin_costs_only_speed(monkeypatch):
    def unpinning(make):
        def made(*args, **kwargs):
            if kwargs.get("pin_memory"):
                raise RuntimeError("out of memory")
            return make(*args, **kwargs)

        return made

    for name in ("empty", "empty_like"):
        monkeypatch.setattr(torch, name, unpinning(getattr(torch, name)))
    model, reference = streamed(chain(8, 3))
    assert_same_step(model, reference, torch.randn(4, 8, device="cpu"), device="sim:0")
    assert not any(each.is_pinned() for each in model.parameters() if each.is_cpu)
