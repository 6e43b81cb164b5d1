"""Random programs around a small model see the same whether it is split or not."""

import contextlib
import copy
import warnings
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_flatten_with_path, tree_leaves
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import simdev
from tests.support import TWO, WORKERS, assert_close, report

CUT = {"devices": TWO, "split_at": ["late"]}
#: The options, and the device of the inputs.
SPLITS = {
    "whole": (CUT | {"microbatches": 1}, "sim:0"),
    "pipelined": (CUT | {"microbatches": 3}, "sim:0"),
    "recomputed": (CUT | {"microbatches": 2, "recompute": True}, "sim:1"),
    "tokens": (CUT | {"microbatches": 6}, "sim:0"),
    "workers": (CUT | {"devices": WORKERS, "microbatches": 2}, "cpu"),
    "mixed": (CUT | {"devices": ["sim:0", "cpu"], "microbatches": 2}, "sim:0"),
    "eager": (CUT | {"mode": "eager"}, "sim:0"),
    "planned": ({"devices": TWO}, "sim:0"),
}
RESULTS = ["early", "features", "scores", "other", "corner", "loss"]


class Net(nn.Module):
    """Its results lead to each other, two of them share memory, and one is its own state."""

    def __init__(self, width, seen_by_all):
        super().__init__()
        self.early, self.late, self.head, self.other = (nn.Linear(width, width) for _ in range(4))
        self.drop, self.seen_by_all = nn.Dropout(0.0), seen_by_all
        self.other.register_buffer("state", torch.zeros(width))
        self.late.register_buffer("centre", torch.randn(width))

    def forward(self, x, extra):
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril_()
        visible[:, : self.seen_by_all] = True
        early = self.drop(self.early(x)).tanh()
        mixed = (early @ early.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ early
        features = (self.drop(self.late(mixed + early)) - self.late.centre).tanh()
        scores, other = self.head(features), self.other(features) + extra
        self.other.state.add_(other.detach().mean((0, 1)))
        results = early, features, scores, other, other[:, 0, :2], scores.square().mean()
        return dict(zip(RESULTS, results, strict=True), state=self.other.state)


def weighed(tensor):
    return (tensor * torch.linspace(0.5, 1.5, tensor.numel(), device=tensor.device).view(tensor.shape)).square().mean()


@dataclass
class Step:
    """Calls the model, does things to its results, and differentiates some of them. Returns all that it saw."""

    calls: int
    used: list[str]
    hooked: list[str]
    retained: list[str]
    asked: list[str]
    how: str
    writes: bool

    def __call__(self, model, make_input):
        seen = {}
        x, extra = make_input().requires_grad_(), make_input().requires_grad_()
        # Only one result depends on this, so its hook must not run for the others.
        (scaled := 2 * extra).register_hook(lambda gradient: seen.update(extra=gradient.clone()))
        outputs = [model(x * (call + 1), scaled) for call in range(self.calls)]
        first = outputs[0]
        if self.writes:
            first["other"].mul_(3)
            # This brings the view's history up to date. Without it, torch crashes when the view gets a hook.
            assert first["corner"].grad_fn
            first["state"][:2] = 0
            model.late.centre.data.mul_(0.5)
        for name in self.hooked:
            first[name].register_hook(lambda gradient, name=name: seen.update({name: gradient}) or -2 * gradient)
        for name in self.retained:
            first[name].retain_grad()
        loss = sum(weighed(output[name]) for output in outputs for name in self.used)
        wanted = [*(first[name] for name in self.asked), x, model.other.weight]
        if self.how == "grad":
            seen["found"] = torch.autograd.grad(loss, wanted, allow_unused=True)
        elif self.how == "inputs":
            loss.backward(inputs=wanted)
        elif self.how == "twice":
            loss.backward(retain_graph=True), loss.backward()
        elif self.how == "penalty":
            found = torch.autograd.grad(loss, wanted, allow_unused=True, create_graph=True)
            sum(100 * each.square().sum().cpu() for each in found if each is not None).backward(inputs=[x])
        else:
            loss.backward()
        with warnings.catch_warnings(action="ignore"):
            seen["gradients"] = [each.grad for each in (x, extra, *first.values())]
        return dict(sorted(seen.items())), outputs


@st.composite
def steps(draw):
    def results(fewest, most):
        return draw(st.lists(st.sampled_from(RESULTS), min_size=fewest, max_size=most, unique=True))

    how = draw(st.sampled_from(["backward", "grad", "inputs", "twice", "penalty"]))
    # A penalty's second pass has a graph of its own, which does not lead through the results.
    is_plain = how != "penalty"
    hooked, retained, writes = results(0, 2 * is_plain), results(0, 3 * is_plain), draw(st.booleans())
    return Step(draw(st.integers(1, 2)), results(1, 3), hooked, retained, results(0, 2), how, writes)


def assert_same(got, want, step):
    for ours, (path, theirs) in zip(tree_leaves(got), tree_flatten_with_path(want)[0], strict=True):
        if torch.is_tensor(ours) or torch.is_tensor(theirs):
            assert_close(ours, theirs, f"{path} of {step}")
        else:
            assert ours == theirs, step


def assert_ran_as_named(model, name):
    described = report(model)
    assert len({stage["device"] for stage in described["stages"]}) == 2
    assert described["mode"] == ("eager" if name == "eager" else "graph")


def prepared(name):
    """The options, the width of the model and a function that makes inputs for it."""
    options, home = SPLITS[name]
    shape = (16, 16, 128) if name == "planned" else (3, 6, 8)
    for device in TWO if name == "planned" else ():
        # Slow enough for the planner to use both.
        simdev.set_device(device, slowdown=60)
    generator = torch.Generator().manual_seed(0)
    return options, shape[-1], lambda: torch.randn(shape, generator=generator).to(home)


@pytest.mark.filterwarnings("ignore:.*mix samples")
@pytest.mark.parametrize("name", SPLITS)
def test_a_program_sees_what_it_would_see_unsplit(name):
    """The steps that hypothesis draws make one program: gradients and state carry over from each to the next."""

    def runner(*, split):
        torch.manual_seed(0)
        options, width, make_input = prepared(name)
        model, updates = Net(width, seen_by_all=4 if name in ("pipelined", "tokens", "eager") else 0), []
        model = fxsplit.compile(model, **options) if split else model.to(SPLITS[name][1])
        for layer in (model.early, model.head if name in ("whole", "tokens", "workers") else model.other):
            layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.other.bias.register_post_accumulate_grad_hook(updates.append)
        return model, lambda step: (step(model, make_input), [each.grad for each in model.parameters()], len(updates))

    (model, ours), (_, theirs) = runner(split=True), runner(split=False)

    @seed(name)
    @settings(max_examples=5 if name == "planned" else 20)
    @given(steps())
    def check(step):
        assert_same(ours(step), theirs(step), step)

    check()
    assert_ran_as_named(model, name)
    assert name in ("whole", "eager") or report(model)["microbatches"] > 1


@pytest.mark.parametrize(("name", "grad_dtype"), [("pipelined", torch.bfloat16), ("workers", torch.float32)])
def test_half_precision_accumulates_as_well_as_unsplit(name, grad_dtype):
    options, home = SPLITS[name]
    unsplit = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).bfloat16()
    exact, model = copy.deepcopy(unsplit).double(), copy.deepcopy(unsplit)
    fxsplit.compile(model, devices=options["devices"], split_at=[3], microbatches=8)
    for parameter in (*model.parameters(), *unsplit.parameters()):
        parameter.grad_dtype = grad_dtype
    for tokens in torch.randint(4, (24, 16)):
        for each, device in ((model, home), (unsplit, "cpu"), (exact, "cpu")):
            each(tokens.to(device)).float().square().mean().backward()
    assert {each.grad.dtype for each in model.parameters()} == {grad_dtype}
    ours, theirs, truth = (
        torch.cat([each.grad.cpu().double().flatten() for each in of.parameters()]) for of in (model, unsplit, exact)
    )
    assert (ours - truth).norm() < 2 * (theirs - truth).norm()


@contextlib.contextmanager
def separate_generators():
    """Give each simulated device a generator of its own for dropout, as CUDA does."""
    generators = {f"sim:{index}": torch.Generator().manual_seed(0) for index in range(simdev.COUNT)}

    def generator(device):
        device = torch.accelerator.current_device_index() if device is None else device
        return generators[f"sim:{device}" if isinstance(device, int) else str(device)]

    def dropout(x, p, train):
        mask = torch.empty(x.shape).bernoulli_(1 - p, generator=generator(x.device)).bool().to(x.device)
        return x * mask * (1 / (1 - p)), mask

    kernels = torch.library.Library("aten", "IMPL")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(torch.sim, "get_rng_state", lambda device=None: generator(device).get_state())
        patch.setattr(torch.sim, "set_rng_state", lambda state, device=None: generator(device).set_state(state))
        kernels.impl("native_dropout", dropout, "PrivateUse1", allow_override=True)
        try:
            yield
        finally:
            kernels._destroy()


WAYS = {
    "plain": lambda call, x: call(x),
    "no gradients": lambda call, x: torch.no_grad()(call)(x),
    "checkpoint": lambda call, x: checkpoint(call, x, use_reentrant=False),
    "reentrant": lambda call, x: checkpoint(call, x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:.*mix samples")
@pytest.mark.parametrize("name", SPLITS)
def test_restoring_the_callers_generators_repeats_the_dropout(name):
    """Unsplit, all these ways to call a model give the same results and gradients from the same random state."""
    # A first call without gradients gets a plan that the next call replaces.
    ways = sorted(WAYS, key=lambda way: (way == "no gradients") != (name in ("pipelined", "planned", "eager")))
    options, width, make_input = prepared(name)
    model, x = Net(width, 0), make_input()
    model.drop.p = 0.3
    fxsplit.compile(model, **options)

    def run(way):
        scores = WAYS[way](lambda x: model(x, x)["scores"], leaf := x.clone().requires_grad_())
        model.zero_grad()
        if scores.requires_grad:
            weighed(scores).backward()
        return scores, leaf.grad, model.late.weight.grad

    with separate_generators():
        seen = {}
        for way in ways:
            with torch.random.fork_rng([] if x.is_cpu else [x.device], device_type="sim"):
                seen[way] = run(way)
        for way, values in seen.items():
            for ours, plain in zip(values[: 1 if way == "no gradients" else None], seen["plain"], strict=False):
                assert_close(ours, plain, way, floor=0)
        assert not torch.equal(run("plain")[0], run("plain")[0])
    assert_ran_as_named(model, name)


def test_an_eager_models_weights_stay_in_place_for_a_call_that_repeats_its_dropout():
    layers = [each for _ in range(6) for each in (nn.Linear(64, 64), nn.Dropout(0.3))]
    model, x = nn.Sequential(*layers), torch.randn(2, 64, device="sim:0")
    model[:6].requires_grad_(False)
    twin = copy.deepcopy(model)
    with separate_generators():
        for each in (model, twin):
            fxsplit.compile(each, devices=TWO, mode="eager", objective="memory")
        with torch.no_grad():
            twin(x)
            with torch.random.fork_rng([x.device], device_type="sim"):
                first = model(x)
        assert_close(model(x), first, floor=0)
        twin(x)
    assert [each.device for each in twin.parameters()] != [each.device for each in model.parameters()]
