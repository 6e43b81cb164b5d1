"""A compiled model is still the user's model."""

import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsplit
from tests import zoo
from tests.support import (
    THREE,
    TWO,
    WORKERS,
    assert_close,
    assert_same_state,
    assert_same_step,
    balanced,
    devices_of,
    report,
    split,
)


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width)
        self.tail = nn.Sequential(nn.GELU(), nn.Linear(width, width))

    def forward(self, x, scale: float = 1.0):
        return self.tail(self.second(self.norm(self.first(x)))) * scale


@fxsplit.compile(devices=TWO, objective="memory")
class Decorated(Net):
    """A docstring."""


def batch():
    return torch.randn(4, 8)


def running(**options):
    model, reference = balanced(Net(), **{"split_at": ["second"], "microbatches": 2} | options)
    assert_same_step(model, reference, batch())
    return model, reference


def test_compiling_keeps_the_object_its_parameters_and_random_state():
    model = Net()
    reference, parameters, x = copy.deepcopy(model), list(model.parameters()), batch()
    seed = torch.get_rng_state()
    assert fxsplit.compile(model, devices=TWO, objective="memory", example_args=(x,)) is model
    assert torch.equal(seed, torch.get_rng_state())
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (type(model), devices_of(model)) == (Net, set(TWO))
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert_same_state(model, reference)


def test_plan_leaves_the_model_alone():
    model = Net()
    members = dict(vars(model))
    plan = fxsplit.plan(model, devices=TWO, objective="memory", example_args=(batch(),))
    assert (devices_of(model), vars(model)) == ({"cpu"}, members)
    assert {stage["device"] for stage in fxsplit.explain(plan).to_dict()["stages"]} == set(TWO)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_that_has_already_stepped_follows_its_parameters(kind):
    model = Net()
    reference = copy.deepcopy(model)
    optimizers = [kind(each.parameters(), lr=1e-2, eps=1e-3) for each in (model, reference)]
    for step in range(4):
        if step == 1:
            fxsplit.compile(model, devices=TWO, objective="memory")
        if step == 3:
            fxsplit.restore(model, "sim:2")
        assert_same_step(model, reference, batch(), device="sim:2" if step else "cpu")
        for optimizer in optimizers:
            optimizer.step()


CHANGES = {
    "freeze": lambda model: model.first.requires_grad_(False),
    "load": lambda model: model.load_state_dict(Net().state_dict()),
    "load and assign": lambda model: model.load_state_dict(Net().state_dict(), assign=True),
    "replace a layer": lambda model: setattr(model, "second", nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 8))),
    "add a layer": lambda model: model.tail.append(nn.Linear(8, 2)),
    "tie": lambda model: setattr(model.second, "weight", model.first.weight),
    "parametrize": lambda model: nn.utils.parametrizations.weight_norm(model.second),
    "eval": lambda model: model.eval(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_the_first_call_take_effect(name):
    model, reference = running(mode="graph")
    for each in (model, reference):
        each.zero_grad()
        torch.manual_seed(1)
        CHANGES[name](each)
    assert_same_step(model, reference, batch())
    assert devices_of(model) == set(TWO)


def test_to_changes_the_dtype_but_warns_and_keeps_the_split():
    model, reference = running()
    assert_same_step(model.double(), reference.double(), batch().double())
    with pytest.warns(UserWarning, match="restore"):
        model.to("sim:0", torch.float32)
    assert_same_step(model, reference.float(), batch())
    assert devices_of(model) == set(TWO)
    assert model.half()(batch().half()).dtype == torch.float16


def test_a_submodule_can_be_called_from_any_device():
    for model, reference in (running(), balanced(Net())):
        assert_same_step(model.tail, reference.tail, batch())
        assert_same_step(model.first, reference.first, batch(), device="sim:1")


def test_hooks_on_the_model_itself_leave_it_a_graph():
    model, reference = running(mode="graph")
    for each in (model, reference):
        each.register_forward_hook(lambda _, args, result: result * 2)
    assert_same_step(model, reference, batch())


def test_a_forward_that_is_wrapped_later_is_what_runs():
    model, reference = running()
    for each in (model, reference):
        each.forward = lambda x, inner=each.forward: inner(x) + 1
    assert_same_step(model, reference, batch())
    assert report(model)["microbatches"] == 2


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_split_and_independent(duplicate):
    model, reference = running()
    model.zero_grad(), reference.zero_grad()
    twin = duplicate(model)
    assert_same_step(twin, reference, batch())
    assert (devices_of(twin), report(twin)["microbatches"]) == (set(TWO), 2)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert b"fxsplit" not in pickle.dumps(duplicate(model.tail))


@pytest.mark.parametrize("number", [1, 2])
def test_a_pickled_model_of_an_earlier_release_still_loads(number):
    model = torch.load(Path(__file__).with_name(f"model_format_{number}.pt"), weights_only=False)
    reference = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    reference.load_state_dict(model.state_dict())
    assert_same_step(model, reference, batch())
    assert ([stage["device"] for stage in report(model)["stages"]], report(model)["microbatches"]) == (WORKERS, 2)


def test_restore_and_compile_again():
    model, reference = running()
    fxsplit.compile(model, devices=THREE, split_at=["second", "tail"])
    assert_same_step(model, reference, batch())
    assert devices_of(model) == set(THREE)
    fxsplit.restore(model, "cpu")
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in reference.modules()]
    assert_same_step(model, reference, batch())


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"microbatches": 1}, {"mode": "eager"}])
def test_a_dropped_model_frees_its_memory(options):
    gc.collect()
    held = [torch.accelerator.memory_allocated(device) for device in TWO]
    model, _ = running(**options)
    model(batch())
    del model
    gc.collect()
    assert [torch.accelerator.memory_allocated(device) for device in TWO] == held


@pytest.mark.parametrize("options", [{}, {"mode": "eager"}])
def test_a_layer_that_outlives_its_model_keeps_only_its_own_memory_and_still_works(options):
    model, reference = split(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), split_at=[1], **options)
    model(torch.randn(4, 8))
    layer, other = model[2], weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert other() is None
    for device in ("cpu", "sim:0", "sim:1"):
        assert_same_step(layer, reference[2], torch.randn(4, 8), device=device)
    assert_same_step(fxsplit.compile(nn.Sequential(layer), devices=TWO), nn.Sequential(reference[2]), torch.randn(4, 8))


def test_a_part_that_spans_devices_stays_split_when_the_rest_is_dropped():
    def build():
        return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(8, 2))

    model, reference = split(build(), split_at=["0.1"], microbatches=2)
    model(torch.randn(4, 8))
    backbone, whole = model[0], weakref.ref(model)
    del model
    gc.collect()
    assert whole() is not None
    assert_same_step(backbone, reference[0], torch.randn(4, 8))


FIRST_USE = """
import gc, weakref, torch, fxsplit

def job():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    fxsplit.compile(model, devices="cpu:0,cpu:1", objective="memory", microbatches=2)
    model(torch.randn(4, 8)).sum().backward()
    str(fxsplit.explain(model))
    return weakref.ref(model)

model = job()
gc.collect()
assert model() is None
assert callable(fxsplit.distributed.compile)
"""


def test_the_first_model_of_a_process_is_freed_although_its_function_set_off_the_imports():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_clipping_spans_the_stages():
    model, reference = running()
    assert_close(fxsplit.clip_grad_norm_(model, 0.01), nn.utils.clip_grad_norm_(reference.parameters(), 0.01))
    assert_same_state(model, reference)


def test_a_gradient_scaler_steps_every_stage():
    model, reference = running()
    x = batch().to("sim:0")
    for each in (model, reference.to("sim:0")):
        optimizer, scaler = torch.optim.SGD(each.parameters(), lr=0.1), torch.amp.GradScaler("sim", init_scale=64.0)
        optimizer.zero_grad()
        with torch.autocast("sim", torch.float16):
            loss = each(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*eagerly")
@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_function_transforms_see_the_model(device):
    model, reference = running()
    x = batch()
    got = torch.func.grad(lambda x: model(x).sum())(x.to(device))
    assert_close(got, torch.func.grad(lambda x: reference(x).sum())(x))


def test_graph_module_has_the_transfers_and_the_models_own_parameters():
    x = torch.randn(2, 3, 32, 32, device="sim:0")
    model, reference = split(zoo.vgg11(), THREE, split_at="6, 13", example_args=(x,))
    graph = fxsplit.graph_module(model)
    graph.graph.lint()
    assert sum(node.target is fxsplit.transfer for node in graph.graph.nodes) == 3
    assert set(graph.parameters()) == set(model.parameters())
    assert_close(graph(input=x), reference(x.cpu()))
    with pytest.raises(fxsplit.FxsplitError, match="other arguments"):
        graph(x[:1])


def test_a_decorated_class_splits_its_instances_and_subclasses():
    class Deeper(Decorated):
        def __init__(self):
            super().__init__()
            self.more = nn.Linear(8, 8)

        def forward(self, x):
            return self.more(super().forward(x))

    assert (Decorated.__name__, Decorated.__doc__) == ("Decorated", "A docstring.")
    for model in (Decorated(width=8), Deeper(), saved_and_loaded(Decorated())):
        assert model(batch()).device.type == "cpu"
        assert devices_of(model) == set(TWO)


def test_of_nested_splits_the_outermost_wins():
    model = fxsplit.compile(nn.Sequential(Decorated(), Decorated()), devices=["sim:2", "sim:3"], split_at=[1])
    model(batch())
    assert [devices_of(each) for each in model] == [{"sim:2"}, {"sim:3"}]


def test_a_decorated_class_needs_its_devices_only_when_called():
    model = fxsplit.compile(devices="cuda:6,cuda:7")(type("Far", (Net,), {}))()
    with pytest.raises(fxsplit.FxsplitError, match="cuda:6"):
        model(batch())
    assert fxsplit.restore(model, "cpu")(batch()).shape == (4, 8)


def test_a_bare_decorator_uses_every_accelerator():
    model = fxsplit.compile(type("Bare", (Net,), {}))()
    model(batch())
    assert all(device.startswith("sim") for device in devices_of(model))


def test_a_bad_first_call_raises_the_models_own_error_and_plans_nothing():
    model, reference = balanced(Net())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(4, 5))
    assert_same_step(model, reference, batch())
    assert report(model)["mode"] == "graph"
