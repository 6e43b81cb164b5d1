"""What a real GPU asks of a graph: the current device, kernels that only some devices have, strides and streams."""

import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsplit
from fxsplit.runtime.transfers import send
from tests.support import TWO, assert_close, assert_same_state, assert_same_step, report, split

MIXED = ["sim:0", "cpu"]
SEEN = set()


@torch.library.custom_op("fxsplit_tests::note_device", mutates_args=(), tags=[torch.Tag.pointwise])
def note_device(x: torch.Tensor) -> torch.Tensor:
    SEEN.add((x.device.index, torch.accelerator.current_device_index()))
    return x.clone()


note_device.register_fake(torch.empty_like)
note_device.register_autograd(lambda _, gradient: note_device(gradient))


def noting(h):
    return torch.ops.fxsplit_tests.note_device(h)


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def two_stages(function, devices=TWO, **options):
    return split(nn.Sequential(nn.Linear(8, 8), Then(function)), devices, split_at=[1], mode="graph", **options)


@pytest.mark.parametrize("options", [{"microbatches": 1}, {"microbatches": 2}, {"recompute": True}], ids=str)
def test_a_custom_op_runs_with_its_device_current(options):
    model, _ = two_stages(noting, **options)
    model(torch.randn(4, 8))
    SEEN.clear()
    model(torch.randn(4, 8)).sum().backward()
    assert {(1, 1)} == SEEN
    assert torch.accelerator.current_device_index() == 0


def test_a_copy_leaves_the_current_device_and_streams_alone():
    before = [torch.accelerator.current_stream(index) for index in range(3)]
    x = torch.arange(8.0)
    with torch.accelerator.device_index(3):
        there = send(send(x, torch.device("sim:1")).open(), torch.device("sim:2")).open()
        assert torch.accelerator.current_device_index() == 3
    assert [torch.accelerator.current_stream(index) for index in range(3)] == before
    assert there.tolist() == x.tolist()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_op_that_the_cpu_lacks_runs_on_the_accelerator(microbatches):
    def counting(h):
        return h * torch.histc((h > 0).int(), 2, 0, 1)[1]

    model, reference = two_stages(counting, MIXED, microbatches=microbatches)
    x = torch.randn(4, 8).to("sim:0")
    assert_close(model(x), reference.to("sim:0")(x))
    assert model[1].weight.is_cpu


@pytest.mark.parametrize("microbatches", [1, 2])
def test_autocast_gives_the_accelerators_dtypes_on_the_cpu(microbatches):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    layers = nn.Sequential(nn.Linear(8, 8), Recurrent(8, 8, batch_first=True), Then(lambda h: h.softmax(-1).cumsum(-1)))
    model, reference = split(layers, MIXED, split_at=[1], mode="graph", microbatches=microbatches)
    x = torch.randn(4, 3, 8).to("sim:0")
    with torch.autocast("sim", torch.bfloat16):
        assert_close(model(x), reference.to("sim:0")(x), tolerance=0.03)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_result_has_the_unsplit_models_strides(order):
    model, reference = two_stages(lambda h: h.permute(order), microbatches=2)
    x = torch.randn(4, 3, 8)
    assert model(x).stride() == reference(x).stride()
    assert report(model)["microbatches"] == 2
    assert_same_step(model, reference, x)


def test_a_default_device_changes_nothing():
    model, reference = two_stages(torch.tanh, MIXED, microbatches=2)
    x = torch.randn(4, 8)
    with torch.device("sim:0"):
        got = model(x)
        got.sum().backward()
    assert_close(got, reference(x))


@pytest.mark.filterwarnings("error:The AccumulateGrad")
def test_gradients_for_several_devices_raise_no_warning_about_streams(request):
    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    model, reference = two_stages(torch.tanh, microbatches=2)
    x = torch.randn(4, 8)
    assert_same_step(model, reference, x, device="sim:0")
    fxsplit.train_step(model, x.to("sim:0"), target=x.to("sim:0"), loss_fn=nn.functional.mse_loss)
    nn.functional.mse_loss(reference(x), x).backward()
    assert_same_state(model, reference)


def thread_state():
    streams = [torch.accelerator.current_stream(index) for index in range(2)]
    modes = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()
    return torch.accelerator.current_device_index(), streams, modes


@pytest.mark.parametrize("microbatches", [1, 2])
def test_ctrl_c_in_any_context_manager_leaves_the_thread_as_it_was(microbatches):
    model, reference = two_stages(noting, microbatches=microbatches)
    x = torch.randn(4, 8)
    model(x).sum().backward()
    before, runtime = thread_state(), str(Path(fxsplit.runtime.__file__).parent)

    def interrupt(frame, event, _):
        nonlocal countdown
        is_managing = frame.f_code.co_name in ("__enter__", "__exit__")
        if is_managing and frame.f_back.f_code.co_filename.startswith(runtime) and event in ("call", "return"):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    for moment in itertools.count(1):
        countdown = moment
        try:
            sys.setprofile(interrupt)
            model(x).sum().backward()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert thread_state() == before, moment
    assert moment > 4
    model.zero_grad()
    assert_same_step(model, reference, x)
