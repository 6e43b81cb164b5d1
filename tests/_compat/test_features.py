import contextlib
import copy
import importlib
import pkgutil
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
import fxsplit.api
from fxsplit._compat.features import Feature, find
from tests.support import TWO, assert_same_step, report

PRIVATE = "fxsplit._compat.torch_private"
DYNAMO = "fxsplit._compat.dynamo"
SCOPE, FRAME = "torch.utils.checkpoint:_checkpoint_hook", "torch.utils.checkpoint:_CheckpointFrame"


@contextlib.contextmanager
def imported_again(package, module, is_missing):
    """A second copy of ``module``, whose look-ups fail where ``is_missing`` says. torch itself keeps its names."""
    resolve = pkgutil.resolve_name
    parent, _, child = package.rpartition(".")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", lambda path: resolve("torch:missing" if is_missing(path) else path))
        if parent:
            patch.setattr(sys.modules[parent], child, sys.modules[package])
        for name in modules_of(package):
            patch.delitem(sys.modules, name)
        try:
            yield importlib.import_module(module)
        finally:
            for name in modules_of(package):
                del sys.modules[name]


def modules_of(package):
    return [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]


def private_names(module=PRIVATE):
    paths = []
    with imported_again(module, module, paths.append):
        return paths


def remove(path, monkeypatch):
    """Rebind what fxsplit has imported from ``torch_private``, which is quicker than importing all of it again."""
    with imported_again(PRIVATE, PRIVATE, path.__eq__) as without:
        pass
    present = vars(sys.modules[PRIVATE]).copy()
    names = {name for name in present if not name.startswith("_") and name in vars(without)}
    for module in map(sys.modules.get, modules_of("fxsplit")):
        for name in names & vars(module).keys():
            if vars(module)[name] is present[name]:
                monkeypatch.setattr(module, name, getattr(without, name))
    return without


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.up, self.down, self.checkpoints = nn.Linear(4, 8), nn.Linear(8, 2), checkpoints

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False) if self.checkpoints else self.layers(x)

    def layers(self, x):
        return self.down(self.up(x).relu())


def step(compile, checkpoints=False, **options):
    reference = Net(checkpoints)
    model = compile(copy.deepcopy(reference), devices=TWO, split_at=["down"], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fxsplit needs to")
        assert_same_step(model, reference, torch.randn(4, 4), device="sim:0")
    return model


@pytest.mark.parametrize("path", private_names())
def test_without_any_one_of_torchs_private_names_results_are_right_or_the_error_is_clear(path, monkeypatch):
    private = remove(path, monkeypatch)
    problem = f"torch {torch.__version__} has no {path.replace(':', '.').rstrip('.')}"
    try:
        described = report(step(fxsplit.compile, microbatches=2))
    except fxsplit.FxsplitError as error:
        assert private.CALLS.problem, "only the names that every call needs may stop a plain model"
        assert problem in str(error)  # noqa: PT017
    else:
        if private.GRAPHS.problem or private.CALLS.problem:
            assert described["mode"] == "graph" or problem in str(described)
        else:
            assert described["mode"] == "graph"


@pytest.mark.parametrize("path", private_names(DYNAMO))
def test_without_any_one_of_dynamos_names_a_compiled_call_is_right_and_says_if_it_is_not_compiled(path):
    with imported_again(DYNAMO, DYNAMO, path.__eq__) as dynamo:
        pass
    inner, compilers, x = torch.compile(torch.sin, backend=lambda *_: 1 / 0), [], torch.ones(2)

    @dynamo.entry_point
    def call(x):
        compilers.extend([dynamo.compiler_around(), dynamo.compiler_of(inner)])
        return dynamo.bypassing(lambda *_: True, lambda: inner(x))

    torch.compiler.reset()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert torch.equal(torch.compile(lambda x: call(x), backend="eager")(x), x.sin())
    problem = f"runs uncompiled: torch {torch.__version__} has no {path.replace(':', '.')}"
    assert any(problem in str(each.message) for each in caught) == (compilers == [None, None])
    assert (None in compilers) == ("fullgraph" not in path)


def test_a_checkpoint_that_cannot_be_traced_runs_eagerly(monkeypatch):
    remove(SCOPE, monkeypatch)
    assert f"torch {torch.__version__} has no" in str(report(step(fxsplit.compile, checkpoints=True)))


@pytest.fixture
def tensor_methods_restored():
    """The methods that a second copy of fxsplit gives ``Tensor`` would not know when the first copy is tracing."""
    before = set(vars(torch.Tensor))
    yield
    for name in vars(torch.Tensor).keys() - before:
        delattr(torch.Tensor, name)


@pytest.mark.usefixtures("tensor_methods_restored")
def test_fxsplit_imports_and_runs_eagerly_with_only_the_names_that_every_call_needs():
    def is_optional(path):
        with imported_again(PRIVATE, PRIVATE, path.__eq__) as without:
            return not without.CALLS.problem

    needed = {path for path in private_names() if not is_optional(path)}
    with imported_again("fxsplit", "fxsplit", lambda path: path not in needed) as bare:
        model = step(bare.compile)
        with pytest.warns(UserWarning, match=r"runs uncompiled: torch .* has no"):
            torch.compile(model, backend="eager")(torch.randn(4, 4))
        with pytest.raises(bare.FxsplitError, match=r"has no torch.utils.checkpoint._CheckpointFrame"):
            step(bare.compile, checkpoints=True)
        with pytest.raises(bare.FxsplitError, match=r"has no .* needs to trace a model"):
            step(bare.compile, mode="graph")


def test_a_missing_name_can_be_subclassed_but_not_used():
    feature = Feature("test")
    assert feature.needs("torch:nn.Linear") is nn.Linear
    feature.check()
    missing = feature.needs("torch._gone:Base")
    assert find("torch:_gone", otherwise=len) is len

    class Child(missing):
        pass

    for use in feature.check, Child, lambda: missing.attribute, lambda: isinstance(1, missing | str):
        with pytest.raises(fxsplit.FxsplitError, match=r"has no torch\._gone\.Base, which fxsplit needs to test"):
            use()
