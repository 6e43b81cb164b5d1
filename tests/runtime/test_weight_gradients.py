import pytest
import torch
from torch import nn

from cost_models.actions import Backward, WeightGradients
from cost_models.schedule import StageCost, Transfer, make_schedule
from fxsplit import solve
from tests import simdev
from tests.device_memory import live_bytes
from tests.support import TWO, WORKERS, assert_close, assert_same_state, assert_same_step, loss_of, report, split


class Tied(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.table = nn.Embedding(words, 16, padding_idx=1)
        blocks = (nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Tanh(), nn.GELU()) for _ in range(4))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(16, words, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)).transpose(0, 1)).transpose(0, 1)


def scheduled(model):
    solution = model._fxsplit.plan.solution
    return {type(action) for action in solve.evaluate(solution.problem, solution.stages).schedule.actions}


def test_weight_gradients_shorten_the_bubble_by_their_own_time():
    def step_s(put_off_s):
        stages = [StageCost(0, 1.0, 2.0), StageCost(1, 1.0, 2.0, receives=(Transfer(0),), put_off_s=put_off_s)]
        return make_schedule(stages, 4, "flush").end_s

    assert (step_s(0.0), step_s(1.0)) == (15.0, 14.0)


@pytest.mark.parametrize("devices", [TWO, WORKERS])
@pytest.mark.parametrize("words", [5, 500])
def test_gradients_add_up_over_microbatches_and_calls(devices, words):
    model, reference = split(Tied(words), devices, split_at=["blocks.2"], microbatches=3)
    for _ in range(2):
        assert_same_step(model, reference, torch.randint(5, (7, 4)))


def test_gradients_that_are_put_off_are_the_same_and_survive_a_second_backward():
    model, reference = split(Tied(5).blocks, split_at=["2"], microbatches=4)
    x = torch.randn(64, 8, 16)
    for each in (model, reference):
        loss = loss_of(each(x))
        loss.backward(retain_graph=True), loss.backward()
    assert scheduled(model) >= {Backward, WeightGradients}
    assert_same_state(model, reference)


def test_nothing_is_put_off_where_that_would_take_much_memory():
    layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)))
    model, reference = split(layers, split_at=["4"], microbatches=2)
    assert_same_step(model, reference, torch.randn(512, 16))
    assert WeightGradients not in scheduled(model)


@pytest.mark.parametrize("create_graph", [False, True])
def test_weights_that_autocast_casts_get_their_gradients(create_graph):
    model, reference = split(Tied(5).blocks, split_at=["2"], microbatches=2)
    reference.to("sim:2")
    x = torch.randn(8, 16)
    for each, device in ((model, "sim:0"), (reference, "sim:2")) * 2:
        with torch.autocast("sim", torch.bfloat16):
            loss = loss_of(each(x.to(device)).float())
        if create_graph:
            loss = sum(
                g.square().sum().cpu() for g in torch.autograd.grad(loss, list(each.parameters()), create_graph=True)
            )
        loss.backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance=5e-2)


def test_a_second_step_under_autocast_holds_no_second_copy_of_the_gradients():
    model, _ = split(nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))), split_at=["8"], microbatches=2)
    peaks = []
    for _ in range(2):
        with torch.autocast("sim", torch.bfloat16):
            loss = model(torch.randn(4, 256, device="sim:0")).sum()
        simdev.reset()
        loss.backward()
        peaks.append(torch.accelerator.max_memory_allocated(1))
    assert peaks[1] < 1.25 * peaks[0]


def test_a_plan_has_room_for_the_sums_of_half_precision_gradients():
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))).bfloat16()
    x = torch.randn(4, 256, dtype=torch.bfloat16)
    layers(x).sum().backward()
    model, _ = split(layers, split_at=["8"], microbatches=2, optimizer=None)
    model(x).sum().backward()
    others = live_bytes(1) - 2 * sum(each.nbytes for each in model[8:].parameters())
    simdev.reset()
    model(x).sum().backward()
    assert 1.0 <= report(model)["peak_bytes"]["sim:1"] / (torch.accelerator.max_memory_allocated(1) - others) < 1.2


def test_the_casts_that_micro_batches_share_are_in_the_plan_for_inference():
    model, _ = split(nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))), split_at=["8"], microbatches=2)
    with torch.autocast("sim", torch.bfloat16), torch.no_grad():
        model(x := torch.randn(4, 256, device="sim:0"))
        others = live_bytes(1) - sum(each.nbytes for each in model[8:].parameters())
        simdev.reset()
        model(x)
    assert 1.0 <= report(model)["peak_bytes"]["sim:1"] / (torch.accelerator.max_memory_allocated(1) - others) < 1.2
