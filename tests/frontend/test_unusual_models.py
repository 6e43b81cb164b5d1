"""Any nn.Module."""

import copy

import pytest
import torch
from torch import nn

import fxsplit
from tests.support import TWO, WORKERS, assert_close, assert_same_step, balanced, count_traces, devices_of, split

pytestmark = pytest.mark.filterwarnings("ignore:.*(eagerly|mix samples|deprecated)")


def around(middle):
    return nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 8))


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(8, 8) / 3 for _ in range(4))
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Linear(2, 2)

    def forward(self, x):
        for weight in self.weights:
            x = (x @ weight.T).tanh()
        return x * self.scale


def with_inference_buffer():
    norm = nn.BatchNorm1d(8, affine=False).eval()
    with torch.inference_mode():
        norm.register_buffer("offset", torch.ones(8))
    norm.register_forward_hook(lambda module, args, result: result + module.offset)
    return around(norm)


BUILDERS = {
    "bare parameters": Bare,
    "one layer": lambda: nn.Linear(8, 8),
    "no parameters": nn.ReLU,
    "nothing at all": nn.Identity,
    "weight norm by hook": lambda: around(nn.utils.weight_norm(nn.Linear(8, 8))),
    "spectral norm": lambda: around(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "cumulative batch norm": lambda: around(nn.BatchNorm1d(8, momentum=None)),
    "scripted layer": lambda: around(torch.jit.script(nn.Linear(8, 8))),
    "inference buffer": with_inference_buffer,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_it_trains_as_it_did(name):
    model = BUILDERS[name]()
    torch.manual_seed(0)
    reference = BUILDERS[name]()
    fxsplit.compile(model, devices=TWO, objective="memory", microbatches=2)
    for rows in (4, 3):
        assert_same_step(model, reference, torch.randn(rows, 8))


def test_a_model_built_and_run_in_inference_mode():
    with torch.inference_mode():
        model, reference = balanced(around(nn.BatchNorm1d(8)).eval(), microbatches=2)
        assert_same_step(model, reference, torch.randn(4, 8))
    assert devices_of(model) == set(TWO)


def test_lazy_layers_are_placed_once_they_have_their_sizes():
    model = fxsplit.compile(nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(8)), devices=TWO, objective="memory")
    x = torch.randn(4, 8)
    with torch.no_grad():
        assert_close(model(x), model(x))
    assert devices_of(model) == set(TWO)


def test_sparse_gradients_stay_sparse():
    model, reference = balanced(
        nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8)), WORKERS, microbatches=2
    )
    tokens = torch.randint(9, (4, 3))
    for each in (model, reference):
        each(tokens).sum().backward()
    assert_close(model[0].weight.grad.cpu().to_dense(), reference[0].weight.grad.to_dense())


def test_a_call_without_tensors_and_an_empty_batch():
    class Generator(nn.Sequential):
        def forward(self, rows):
            return super().forward(torch.ones(rows, 8))

    model, reference = balanced(Generator(nn.Linear(8, 8), nn.Linear(8, 8)), microbatches=2)
    for rows in (3, 0):
        assert_close(model(rows), reference(rows))
    model, reference = balanced(around(nn.GELU()), microbatches=2)
    for rows in (4, 0, 3):
        assert_close(model(torch.ones(rows, 8)), reference(torch.ones(rows, 8)))


def test_functional_call_passes_gradients_to_the_given_weights(monkeypatch):
    model, reference = balanced(around(nn.GELU()))
    x, slopes = torch.randn(4, 8), []
    weights = copy.deepcopy(dict(reference.named_parameters()))
    model(x)
    for each in (model, reference):
        result = torch.func.functional_call(each, {name: 2 * weight for name, weight in weights.items()}, x)
        slopes.append(torch.autograd.grad(result.sum(), weights["0.weight"])[0])
    assert_close(*slopes)
    model(x)
    traces = count_traces(monkeypatch)
    doubled = {name: 2 * weight for name, weight in model.named_parameters()}
    assert_close(torch.func.functional_call(model, doubled, x), result)
    model(x)
    assert not traces


class Policy(nn.Sequential):
    def forward(self, x):
        with torch.enable_grad():
            return torch.distributions.Independent(torch.distributions.Normal(super().forward(x), 1.0), 1)


@pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")
@pytest.mark.parametrize("grad", [True, False])
def test_a_distribution_comes_back_with_the_gradient_that_the_model_gave_it(grad):
    models, x = split(Policy(nn.Linear(8, 8), nn.Linear(8, 8)), split_at=[1]), torch.randn(4, 8)
    with torch.set_grad_enabled(grad):
        results = [each(x) for each in models]
    for result in results:
        result.log_prob(x).sum().backward()
    assert_close(*(each[0].weight.grad for each in models))


def test_a_replaced_linear_function_acts_once(monkeypatch):
    original = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: original(*args) * 2)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    assert_same_step(*split(model, split_at=[1], microbatches=2), torch.randn(4, 8))
