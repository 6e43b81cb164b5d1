"""Things that a captured graph would get silently wrong."""

import collections
import contextvars
import dataclasses
import functools
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests.support import TWO, assert_close, assert_same_step, balanced, devices_of, report, split

pytestmark = pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")

SCALE = 1.0
SETTINGS = {"scale": 1.0}
VARIABLE = contextvars.ContextVar("scale", default=1.0)
LOG = []
FILE = types.ModuleType("settings")
FILE.SCALE = FILE.OTHER = 1.0


class Probe(nn.Module):
    """``body`` sees ``early`` from the first device and ``late`` from the second."""

    shared_scale = 1.0

    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.body, self.calls, self.history = body, 0, []
        self.settings = types.SimpleNamespace(scales=[1.0], array=np.ones(8, np.float32))
        self.generator, self.numpy, self.counter = random.Random(0), np.random.default_rng(0), iter(range(1, 100))
        self.plain = torch.ones(8)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        early = self.first(x)
        return self.third(self.body(self, early, self.second(early)))


def probe(body, **options):
    return split(Probe(body), split_at=["second"], microbatches=2, **options)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, factor, b):
        ctx.save_for_backward(a, b)
        return a * b * factor

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient * b, None, gradient * a


product = Product.apply


def tensor_hook(self, early, late):
    late.register_hook(lambda gradient: gradient * 3)
    return late + early


def counts(self, early, late):
    self.calls += 1
    return late * self.calls


def appends(self, early, late):
    self.history.append(late.detach().mean())
    return late * sum(self.history)


def rebinds_a_buffer(self, early, late):
    self.average = 0.5 * self.average + late.detach().mean(0)
    return late + self.average


def changes_a_weight(self, early, late):
    self.third.weight.data.mul_(0.9)
    return late


def differentiates(self, early, late):
    return late + torch.autograd.grad(late.sum(), early, create_graph=True)[0]


def updates_a_buffer(self, early, late):
    before = late * self.average.clone()
    self.average.mul_(0.5).add_(late.detach().mean(0))
    return before + self.average


def sets_a_flag_once(self, early, late):
    if not self.calls:
        self.calls = 1
        return late * 2
    return late


def writes_without_grad(self, early, late):
    total = late + early
    with torch.no_grad():
        total.clamp_(-0.1, 0.1)
    return total


def writes_through_data(self, early, late):
    hidden = late.tanh()
    before = hidden + early
    hidden.data.clamp_(-0.1, 0.1)
    return before + early * hidden


def writes_through_a_reshape(self, early, late):
    hidden = late.view(-1, 2, 4).transpose(1, 2).tanh() * 2
    hidden.transpose(1, 2).view(-1)[::2] = 0
    return hidden.flatten(1)


def saves_in_half(self, early, late):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.round(decimals=1), lambda tensor: tensor):
        return late.sin()


def averages_weights(self, early, late):
    self.third.bias.data = 0.5 * self.first.bias.data + 0.5 * self.third.bias.data
    return late


EAGER = {
    "through .data": writes_through_data,
    "hooks on saved tensors": saves_in_half,
    "sets a tensor's .data": averages_weights,
    "custom backward": lambda self, early, late: Reverse.apply(late) + early,
    "custom backward ": lambda self, early, late: product(early, 2.0, late),
    "hooks a tensor": tensor_hook,
    "writes self.calls": counts,
    "writes self.history": appends,
    "writes self.average": rebinds_a_buffer,
    "changes the parameter third.weight": changes_a_weight,
    "uses autograd": differentiates,
    "Python random": lambda self, early, late: late * self.generator.random(),
    "Generator": lambda self, early, late: late * self.numpy.random(),
    "iterator": lambda self, early, late: late * next(self.counter),
    "clock": lambda self, early, late: late * (time.time() > 0),
    "tensor's values": lambda self, early, late: late if late.sum() > 0 else early,
    "tensor's values ": lambda self, early, late: late + early[early > 0].sum() + sum(late.tolist()[0]),
}
GRAPH = {
    "write through a reshape": writes_through_a_reshape,
    "comparison in place": lambda self, early, late: (
        late * (late.detach().clone().gt_(0) + late.detach().clone().lt_(1))
    ),
    "buffer updated in place": updates_a_buffer,
    "flag set once": sets_a_flag_once,
    "write under no_grad": writes_without_grad,
    "tensors made in forward": lambda self, early, late: late + torch.arange(8) + torch.tensor([0.5] * 8) + self.plain,
    "module made in forward": lambda self, early, late: nn.GELU()(late),
    "branch on batch size": lambda self, early, late: late * 2 if late.shape[0] == 1 else late + early,
    "branch on a size's type": lambda self, early, late: late * (2 if isinstance(late.shape[0], int) else 3),
    "asks if it is compiled": lambda self, early, late: late if torch.compiler.is_compiling() else late * 2,
    "checkpoint": lambda self, early, late: checkpoint(
        lambda a: self.second(a).sin() * late, early, use_reentrant=False
    ),
    "reentrant": lambda self, early, late: checkpoint(lambda a, b: self.third(a) * b, early, late, use_reentrant=True),
}


def run(model, reference):
    for rows in (4, 4, 6, 1):
        assert_same_step(model, reference, torch.randn(rows, 8))
    assert devices_of(model) == set(TWO)
    assert (model.calls, len(model.history)) == (reference.calls, len(reference.history))


@pytest.mark.parametrize("reason", EAGER)
def test_what_a_graph_would_miss_runs_eagerly_and_says_why(reason):
    model, reference = probe(EAGER[reason])
    run(model, reference)
    assert report(model)["mode"] == "eager"
    assert reason.strip() in " ".join(str(fxsplit.explain(model)).split())


@pytest.mark.parametrize("name", GRAPH)
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_both_executors_give_the_unsplit_results(name, mode):
    run(*probe(GRAPH[name], mode=mode))


def closure():
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return (lambda self: scale), (lambda model, value: change(value))


CHANGES = {
    "held module": (lambda self: self.settings.file.SCALE, lambda model, value: setattr(FILE, "SCALE", value)),
    "getattr of a module": (
        lambda self: getattr(FILE, "OTHER", 1.0),
        lambda model, value: setattr(FILE, "OTHER", value),
    ),
    "weight's attribute": (
        lambda self: getattr(self.first.weight, "gain", 1.0),
        lambda model, value: setattr(model.first.weight, "gain", value),
    ),
    "attribute": (lambda self: self.calls + 1.0, lambda model, value: setattr(model, "calls", value)),
    "new attribute": (
        lambda self: getattr(self, f"scale{1}", 1.0),
        lambda model, value: setattr(model, "scale1", value),
    ),
    "class attribute": (lambda self: self.shared_scale, lambda model, value: setattr(Probe, "shared_scale", value)),
    "nested list": (lambda self: self.settings.scales[0], lambda model, value: model.settings.scales.insert(0, value)),
    "array": (lambda self: float(self.settings.array[0]), lambda model, value: model.settings.array.fill(value)),
    "tensor": (lambda self: self.plain, lambda model, value: setattr(model, "plain", torch.full((8,), value))),
    "tensor's values": (lambda self: self.plain, lambda model, value: model.plain.fill_(value)),
    "global": (lambda self: SCALE, lambda model, value: globals().update(SCALE=value)),
    "global dict": (lambda self: SETTINGS["scale"], lambda model, value: SETTINGS.update(scale=value)),
    "context variable": (lambda self: VARIABLE.get(), lambda model, value: VARIABLE.set(value)),
    "closure": closure(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_value_is_noticed_and_captured_again(name):
    read, change = CHANGES[name]
    model, reference = probe(lambda self, early, late: early + late * read(self), mode="graph")
    model.settings.file = reference.settings.file = FILE
    for value in (2.0, 3.0, 1.0):
        assert_same_step(model, reference, torch.randn(4, 8))
        change(model, value), change(reference, value)
    assert_same_step(model, reference, torch.randn(4, 8))


def test_a_memoized_tensor_is_real_and_stays_the_same():
    @functools.lru_cache
    def noise(width):
        return torch.randn(width)

    model, reference = probe(lambda self, early, late: late + noise(8))
    for _ in range(3):
        assert_same_step(model, reference, torch.randn(4, 8))
    assert report(model)["mode"] == "graph"


def test_side_effects_happen_once_per_call_and_never_on_fake_data(capsys):
    def body(self, early, late):
        print("called")
        LOG.append(late.detach().cpu())
        return late

    LOG.clear()
    model, _ = probe(body)
    for _ in range(3):
        model(torch.randn(4, 8))
    assert capsys.readouterr().out == "called\n" * 3
    assert [type(each) for each in LOG] == [torch.Tensor] * 3


@pytest.mark.parametrize("module", [random, np.random])
def test_global_random_numbers_are_drawn_as_without_fxsplit(module):
    model, reference = probe(lambda self, early, late: late * module.random())
    x, results = torch.randn(4, 8), []
    for each in (model, reference):
        module.seed(0)
        results.append(torch.stack([each(x) for _ in range(3)]))
    assert_close(*results)


def test_the_graph_returns_when_a_hook_is_removed():
    model, reference = probe(lambda self, early, late: early + late)
    assert_same_step(model, reference, torch.randn(4, 8))
    seen = []
    handles = [
        each.second.register_forward_hook(lambda _, x, y: seen.append(y.shape) or y * 2) for each in (model, reference)
    ]
    with pytest.warns(UserWarning, match="hook") as caught:
        for _ in range(2):
            assert_same_step(model, reference, torch.randn(4, 8))
    assert (len(caught), seen, report(model)["mode"]) == (1, [(4, 8)] * 4, "eager")
    assert caught[0].filename == assert_same_step.__code__.co_filename, "it points at the line that called the model"
    for handle in handles:
        handle.remove()
    assert_same_step(model, reference, torch.randn(4, 8))
    assert report(model)["mode"] == "graph"


def test_graph_mode_names_the_line_that_prevents_a_graph():
    model, _ = probe(tensor_hook, mode="graph")
    with pytest.raises(
        fxsplit.FxsplitError, match=rf"register_hook.*test_audit.py:{tensor_hook.__code__.co_firstlineno + 1}"
    ):
        model(torch.randn(4, 8))


def test_an_input_changed_in_place_is_changed_for_the_caller():
    model, reference = split(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Linear(8, 8)), split_at=[2])
    x = torch.randn(4, 8)
    ours = x.clone()
    assert_close(model(ours), reference(x))
    assert torch.equal(ours, x)


def test_a_container_that_the_model_changes_is_changed_for_the_caller():
    class Pops(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch["x"]) * batch.pop("scale")

    model, _ = balanced(Pops(nn.Linear(8, 8), nn.Linear(8, 8)))
    batch = {"x": torch.randn(4, 8), "scale": 2.0}
    model(batch)
    assert list(batch) == ["x"]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    pair: Pair
    rows: int


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, batch, *, scale):
        hidden = self.first(batch["pair"].left)
        return Result(Pair(hidden, self.second(hidden + batch["pair"].right) * scale), hidden.shape[0])


def test_nested_arguments_and_results_keep_their_types():
    model, reference = split(Structured(), split_at=["second"], microbatches=2, mode="graph")
    x = torch.randn(4, 8)
    for pair, scale in [(Pair(x, x), 1), (Pair(x, -x), 1), (Pair(x, x), 2.5), (Pair(x[:3], -x[:3]), 1)]:
        got, want = (each({"pair": pair}, scale=scale) for each in (model, reference))
        assert (type(got), type(got.pair), got.rows) == (Result, Pair, want.rows)
        assert_close(torch.stack(got.pair), torch.stack(want.pair))
