"""What a graph must keep of a call, although it changes no value of the results."""

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn

import fxsplit
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import arguments
from fxsplit.capture.tracing import capture
from tests import simdev, zoo
from tests.support import TWO, assert_close, assert_same_step, report, split

HOME = TWO[0]


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.first, self.last, self.spare, self.end = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), end

    def forward(self, x):
        return self.end(self, self.last(self.first(x).tanh()))


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    ("check", "error"),
    [
        (lambda y: torch.linalg.cholesky(y.T @ y - 1e3 * y.sum().isnan() * torch.eye(8, device=y.device) + 1e3), None),
        (lambda y: F.embedding(y.isnan().long() * 9, y.new_zeros(2, 2)), IndexError),
        (lambda y: 1 // (~y.isnan()).long(), RuntimeError),
    ],
)
def test_an_unused_op_that_checks_its_operands_still_raises(check, error, microbatches):
    model, reference = split(
        Ending(lambda self, y: (check(self.spare(y)), y)[1]), split_at=["last"], microbatches=microbatches
    )
    if error:
        assert_same_step(model, reference, torch.randn(4, 8))
    with pytest.raises(error or torch.linalg.LinAlgError):
        model(torch.full((4, 8), torch.nan))
    assert report(model)["mode"] == "graph"
    simdev.hazards()


def test_unused_ops_that_cannot_raise_are_left_out():
    model, _ = split(Ending(lambda self, y: (self.spare(y[:, None].softmax(-1)).tanh() / y, y)[1]), split_at=["last"])
    model(torch.randn(4, 8))
    assert sum("aten" in str(node.target) for node in fxsplit.graph_module(model).graph.nodes) == 3


def test_a_tensor_made_like_another_has_its_strides():
    def end(_, y):
        like = torch.zeros_like(y.T)
        like.reshape(-1)[:5] = 1  # This writes to a copy.
        return y + like.T, torch.ones_like(y.T), torch.ones_like(y.T, memory_format=torch.contiguous_format)

    model, reference = split(Ending(end), split_at=["last"], microbatches=2)
    x = torch.randn(4, 8)
    for got, want in zip(model(x), reference(x), strict=True):
        assert_close(got, want)
        assert got.stride() == want.stride()


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.masked_fill_(torch.eye(8, device=y.device) > 0, 0.0),
        lambda y: y.tril_(),
        lambda y: y.cumsum_(-1),
        lambda y: F.hardswish(y, inplace=True).masked_fill_(y > 0.1, 0.0).mul_(2),
    ],
)
def test_an_op_in_place_keeps_the_strides_of_its_target(write):
    model, reference = split(
        Ending(lambda _, y: write((y[:, None] * y[..., None]).mT)), split_at=["last"], microbatches=1
    )
    x = torch.randn(4, 8)
    assert_close(model(x).mT.view(-1), reference(x).mT.view(-1))
    assert report(model)["mode"] == "graph"


def sending(_, y):
    sent = y.cpu()
    back = sent.to(y.device)
    sent += 1
    made = torch.empty(4, 8, device="cpu").copy_(y)
    return y, sent, back, made, y.detach().to("cpu").T.double(), y.sum().cpu() * y


def computing_on_the_cpu(_, y):
    sent = y.cpu()
    with torch.autocast(HOME.partition(":")[0], torch.bfloat16):
        product = sent @ sent.T
    with torch.autocast("cpu", torch.bfloat16):
        return product, sent @ sent.T, sent.topk(2).values, y[sent.argmax(0)]


@pytest.mark.parametrize("devices", [TWO, [HOME, "cpu"]], ids=",".join)
@pytest.mark.parametrize(("end", "mode"), [(sending, "graph"), (sending, "eager"), (computing_on_the_cpu, "auto")])
def test_what_forward_sends_to_the_cpu_comes_back_there(end, mode, devices):
    model, reference = split(Ending(end), devices, split_at=["last"], mode=mode)
    x = torch.randn(4, 8, device=HOME)
    for got, want in zip(model(x), reference.to(HOME)(x), strict=True):
        assert (got.device, got.dtype) == (want.device, want.dtype)
        assert_close(got, want)


def test_the_accelerators_autocast_leaves_tensors_made_on_the_cpu_alone():
    def end(_, y):
        on_cpu, moved = torch.arange(300.0)[:, None], torch.tensor([[257.0]], device=y.device)
        with torch.autocast(y.device.type, torch.bfloat16):
            return y, (on_cpu @ on_cpu.T).to(y.device), moved @ moved

    model, reference = split(Ending(end), split_at=["last"], mode="graph")
    x = torch.randn(4, 8, device=HOME)
    for got, want in zip(model(x), reference.to(HOME)(x), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_last_stage_on_the_cpu_keeps_only_what_was_sent_there(mode):
    model, _ = split(
        Ending(lambda _, y: (y, y.cpu().sin(), y.cpu().to(y.device))), [HOME, "cpu"], split_at=["last"], mode=mode
    )
    assert [str(each.device) for each in model(torch.randn(4, 8, device=HOME))] == [HOME, "cpu", HOME]


@pytest.mark.parametrize(
    "change", [lambda positions: positions[:, 5:].sub_(5), lambda positions: positions.add_(positions)]
)
def test_positions_that_are_changed_in_place_may_pack_sequences(change):
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = T.LlamaModel(T.LlamaConfig(**zoo.SMALL | {"num_hidden_layers": 2}, use_cache=False))

        def forward(self, ids):
            change(positions := torch.arange(ids.shape[1], device=ids.device).unsqueeze(0))
            return self.model(ids, position_ids=positions).last_hidden_state

    model, reference = split(Packing(), split_at=["model.layers.1"], microbatches=1)
    ids = zoo.tokens(1, 9)
    assert_close(model(ids), reference(ids))
    assert report(model)["mode"] == "graph"


def test_positions_that_count_up_need_no_mask():
    model = T.LlamaModel(T.LlamaConfig(**zoo.SMALL | {"num_hidden_layers": 1}, use_cache=False))
    program = capture(model, model.forward, Inputs.of((zoo.tokens(2, 9),), {}), torch.device(HOME)).program
    assert [arguments(node)["is_causal"] for node in program.ops if "attention" in node.name] == [True]


def test_a_check_of_constants_needs_no_values_and_is_made_again_when_they_change():
    from torchvision.transforms import Normalize

    model, reference = split(nn.Sequential(Normalize([0.5] * 3, [0.2] * 3), nn.Conv2d(3, 4, 1)), mode="graph")
    assert_same_step(model, reference, torch.randn(2, 3, 4, 4))
    model = fxsplit.compile(model, devices=TWO)
    assert_same_step(model, reference, torch.randn(2, 3, 4, 4))
    model[0].std[1] = 0.0
    with pytest.raises(ValueError, match="std evaluated to zero"):
        model(torch.randn(2, 3, 4, 4))
