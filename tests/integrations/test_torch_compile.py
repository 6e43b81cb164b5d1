import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import zoo
from tests.recipes import run_recipe
from tests.support import TWO, WORKERS, assert_close, assert_same_state, devices_of, loss_of, report

OPTIONS = {"devices": TWO, "objective": "memory", "microbatches": 2}


class Block(nn.Sequential):
    def forward(self, x):
        """Dynamo 2.11 starts no graph in torch's own code."""
        return super().forward(x)


class Stack(nn.Module):
    def __init__(self, checkpointed=False, dropout=0.0):
        super().__init__()
        self.first, self.checkpointed = nn.Linear(8, 8), checkpointed
        blocks = (Block(nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh()) for _ in range(4))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        x = self.first(x).sin()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


class Backend:
    """Notes the ops of each graph that it compiles, and of each that runs."""

    def __init__(self):
        self.graphs, self.runs = [], []

    def __call__(self, graph, inputs):
        ops = [node.target.__name__.partition(".")[0] for node in graph.graph.nodes if node.op == "call_function"]
        self.graphs.append(ops)
        return lambda *args: (self.runs.extend(ops), graph.forward(*args))[1]


@pytest.fixture(autouse=True)
def compiling():
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        yield


def around(model, **options):
    return torch.compile(fxsplit.compile(model, **OPTIONS), **options)


def inside(model, **options):
    return fxsplit.compile(torch.compile(model, **options), **OPTIONS)


def in_place(model, **options):
    model.compile(**options)
    return fxsplit.compile(model, **OPTIONS)


def forward_before(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return fxsplit.compile(model, **OPTIONS)


def blocks_before(model, **options):
    [block.compile(**options) for block in model.blocks]
    return fxsplit.compile(model, **OPTIONS)


def blocks_after(model, **options):
    fxsplit.compile(model, **OPTIONS)(torch.randn(4, 8))
    [block.compile(**options) for block in model.blocks]
    return model


def blocks_wrapped(model, **options):
    model.blocks = nn.ModuleList(torch.compile(block, **options) for block in model.blocks)
    return fxsplit.compile(model, **OPTIONS)


def assert_trains_alike(call, reference, sizes=(4, 4)):
    for rows in sizes:
        x = torch.randn(rows, 8)
        got, want = call(x), reference(x)
        assert_close(got, want)
        loss_of(got).backward(), loss_of(want).backward()
    for ours, theirs in zip(call.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    "combine", [around, inside, in_place, forward_before, blocks_before, blocks_after, blocks_wrapped]
)
def test_what_was_asked_for_is_compiled_and_the_pipeline_stays(combine):
    model, backend = Stack(), Backend()
    reference, call = copy.deepcopy(model), combine(model, backend=backend, fullgraph=True)
    assert_trains_alike(call, reference)
    assert devices_of(model) == set(TWO)
    assert (report(call)["mode"], report(call)["microbatches"]) == ("graph", 2)
    # Two steps of two micro-batches.
    assert backend.runs.count("tanh") == 4 * 4
    assert backend.runs.count("sin") == (0 if combine.__name__.startswith("blocks") else 4)
    assert sum("tanh" in ops for ops in backend.graphs) < 4
    assert "uncompiled ops" in " ".join(str(fxsplit.explain(call)).split())


def test_fullgraph_around_cpu_workers():
    model = Stack()
    reference, split = copy.deepcopy(model), fxsplit.compile(model, **OPTIONS | {"devices": WORKERS})
    assert_trains_alike(torch.compile(split, backend=Backend(), fullgraph=True), reference)


def test_a_direct_call_is_not_compiled_and_restore_gives_blocks_their_compiler_back():
    model, backend = Stack(), Backend()
    around(model, backend=backend)(torch.randn(4, 8))
    backend.runs.clear()
    model(torch.randn(4, 8))
    assert not backend.runs
    fxsplit.restore(blocks_before(Stack(), backend=backend))(torch.randn(4, 8))
    assert backend.runs.count("tanh") == 4


def test_checkpoints_and_uneven_micro_batches_of_changing_sizes():
    model = Stack(checkpointed=True)
    reference = copy.deepcopy(model)
    call = torch.compile(fxsplit.compile(model, **OPTIONS | {"devices": WORKERS}), backend="aot_eager")
    assert_trains_alike(call, reference, sizes=(5, 7))


def test_dropout_on_cpu_workers_draws_as_it_does_uncompiled():
    model = fxsplit.compile(Stack(checkpointed=True, dropout=0.5), **OPTIONS | {"devices": WORKERS})
    x, gradients = torch.randn(4, 8), []
    for call in (model, torch.compile(model, backend=Backend())):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(loss_of(call(x)), model.first.weight)[0])
    assert_close(*gradients)


def test_a_compiled_training_step_and_train_step():
    model, backend = Stack(), Backend()
    reference, x = copy.deepcopy(model), torch.randn(4, 8)
    wrapped = around(model, backend=backend)
    torch.compile(lambda: model(x).sum().backward(), backend=backend)()
    fxsplit.train_step(wrapped, x, loss_fn=torch.sum)
    (2 * reference(x).sum()).backward()
    assert_same_state(model, reference)
    assert backend.runs.count("tanh") == 4 * 4


def test_a_language_model_that_is_pipelined_along_its_tokens():
    build, make_inputs, _ = zoo.MODELS["gpt2"]
    model, backend, (args, kwargs) = build(), Backend(), make_inputs(1, 0)
    reference, call = copy.deepcopy(model), around(model, backend=backend)
    call(*args, **kwargs).loss.backward(), reference(*args, **kwargs).loss.backward()
    assert_same_state(model, reference)
    assert report(model)["divided"] == "tokens"
    assert "layer_norm" in backend.runs


def test_an_eager_model_says_that_it_is_not_compiled():
    model, backend = Stack(), Backend()
    reference = copy.deepcopy(model)
    call = torch.compile(fxsplit.compile(model, **OPTIONS | {"mode": "eager"}), backend=backend)
    with pytest.warns(UserWarning, match="without torch.compile"):
        assert_trains_alike(call, reference)
    assert not backend.graphs


@pytest.mark.parametrize("combine", [in_place, forward_before, blocks_before, blocks_wrapped])
def test_compiled_code_in_an_eager_model_still_moves_its_operands(combine, monkeypatch):
    monkeypatch.setitem(OPTIONS, "mode", "eager")
    model = Stack()
    reference = copy.deepcopy(model)
    assert_trains_alike(combine(model, backend=Backend(), fullgraph=True), reference)
    assert devices_of(model) == set(TWO)


class HigherOrder(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.slope = nn.Parameter(torch.randn(1))

    def forward(self, x):
        x = super().forward(x)
        if self.training:
            return torch.cond(x.sum() > 0, lambda x: x.sin() * self.slope, lambda x: x.cos() * self.slope, (x,))
        x = x[None, None]
        return flex_attention(x, x, x, lambda score, b, h, query, key: score + self.slope[0] * (query - key))[0, 0]


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:fxsplit runs the model eagerly")
def test_ops_that_take_functions_keep_the_weights_that_those_capture():
    model = nn.Sequential(HigherOrder(), HigherOrder())
    reference = copy.deepcopy(model)
    assert_trains_alike(fxsplit.compile(model, devices=WORKERS, split_at=[1]), reference)
    x = torch.randn(4, 8)
    with torch.no_grad():
        assert_close(model.eval()(x), reference.eval()(x))
    assert report(model)["mode"] == "eager"


def test_recipes():
    def given():
        torch.manual_seed(0)
        return {"model": Stack(), "batch": torch.randn(4, 8), "backend": Backend()}

    reference = given()
    reference["model"](reference["batch"]).square().mean().backward()
    for ran in (
        run_recipe("torch-compile.md", "The whole model", **given()),
        run_recipe("torch-compile.md", "Some blocks", **given()),
    ):
        assert_close(next(ran["model"].parameters()).grad, reference["model"].first.weight.grad)
        assert "tanh" in ran["backend"].runs
