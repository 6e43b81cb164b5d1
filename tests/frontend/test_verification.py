import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit
from tests.device_memory import live_bytes

TWO = ["sim:0", "sim:1"]


class Net(nn.Module):
    def __init__(self, between=lambda model, hidden: hidden):
        super().__init__()
        self.first = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 32), nn.Dropout(0.5))
        self.second, self.between, self.calls = nn.Linear(32, 4), between, 0

    def forward(self, x):
        return {"scores": self.second(self.between(self, self.first(x)))}


def split(model, cut="second", shape=(8, 16)):
    """Planned for catalogue cards, which takes no time to measure."""
    plan = fxsplit.plan(model, devices="2x T4", split_at=[cut], microbatches=2, example_args=(torch.randn(shape),))
    return fxsplit.compile(model, devices=TWO, plan=plan)


def test_a_correct_split_agrees_and_is_timed():
    result = fxsplit.verify(split(Net()), torch.randn(8, 16, device="sim:0"))
    assert result
    assert max(result.outputs.largest, result.gradients.largest) < 1e-5
    assert min(result.measured_s, result.predicted_s) > 0
    assert "agrees" in str(result)


@pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")
def test_the_model_the_inputs_and_the_random_state_stay_as_they_were():
    def count(model, hidden):
        model.calls += 1
        model.kept = hidden * 2
        return hidden

    model, x = split(Net(count)), torch.randn(8, 16, requires_grad=True)
    model(x.detach())["scores"].sum().backward()
    state, gradient = copy.deepcopy(model.state_dict()), model.second.weight.grad.clone()
    random_state, report = torch.get_rng_state(), fxsplit.explain(model).to_dict()
    assert fxsplit.verify(model, x=x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model.second.weight.grad, gradient)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model.training, model.first[2].p, model.calls, x.grad) == (True, 0.5, 1, None)
    assert fxsplit.explain(model).to_dict() == report


def test_outputs_that_differ_are_caught():
    model = split(Net(lambda model, hidden: hidden if hidden.is_cpu else hidden.flip(0)))
    result = fxsplit.verify(model, torch.randn(8, 16))
    assert not result
    assert result.outputs.relative > 0.1
    assert "DIFFERS" in str(result)


@pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")
def test_outputs_inside_an_object_are_compared():
    class Box:
        def __init__(self, result):
            self.result = result

    model = split(Net(lambda model, hidden: hidden if hidden.is_cpu else hidden.flip(0)))
    model.register_forward_hook(lambda model, args, result: Box(result))
    assert fxsplit.verify(model, torch.randn(8, 16)).outputs.relative > 0.1


def test_gradients_that_differ_are_caught_and_named_though_the_outputs_agree():
    model = split(Net(lambda model, hidden: hidden if hidden.is_cpu else 2 * hidden - hidden.detach()))
    result = fxsplit.verify(model, torch.randn(8, 16))
    assert not result
    assert result.outputs.largest < 1e-5
    assert (result.gradients.name.split(".")[0], result.gradients.relative) == ("first", pytest.approx(1, rel=1e-3))


def test_a_nan_on_one_side_is_a_difference_and_on_both_is_not():
    x = torch.randn(8, 16)
    with torch.no_grad():
        assert not fxsplit.verify(split(Net(lambda model, hidden: hidden if hidden.is_cpu else hidden.log())), x)
        both = fxsplit.verify(split(Net(lambda model, hidden: hidden.log())), x)
    assert both
    assert both.gradients is None


def test_dropout_with_a_fixed_rate_is_turned_off_by_eval_mode():
    model = split(Net(lambda model, hidden: F.dropout(hidden, 0.5, model.training)))
    assert fxsplit.verify(model, torch.randn(8, 16))


def test_a_model_that_is_always_random_is_refused():
    with pytest.raises(fxsplit.FxsplitError, match="random"):
        fxsplit.verify(split(Net(lambda model, hidden: hidden + torch.randn_like(hidden))), torch.randn(8, 16))


def test_weights_are_not_copied_on_their_devices():
    x = torch.randn(2, 512)
    with torch.no_grad():
        layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        model = split(layers, 2, x.shape)
        held = live_bytes(1)
        torch.accelerator.reset_peak_memory_stats(1)
        assert fxsplit.verify(model, x)
    assert torch.accelerator.max_memory_allocated(1) - held < 0.39 * layers[-1].weight.nbytes


def test_inference_mode_checks_the_outputs_alone():
    model = split(Net().eval())
    with torch.inference_mode():
        result = fxsplit.verify(model, torch.randn(8, 16))
    assert result
    assert result.gradients is None


def test_autocast_applies_to_both_models():
    model = split(Net())
    with torch.autocast("sim", dtype=torch.bfloat16):
        assert fxsplit.verify(model, torch.randn(8, 16, device="sim:0"))


def test_a_plain_model_is_refused():
    with pytest.raises(fxsplit.FxsplitError, match=r"fxsplit\.compile"):
        fxsplit.verify(Net(), torch.randn(8, 16))
