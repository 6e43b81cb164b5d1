"""What "the split model behaves like the unsplit one" means, as assertions."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxsplit
from fxsplit.capture import tracing

TWO = ["sim:0", "sim:1"]
THREE = ["sim:0", "sim:1", "sim:2"]
WORKERS = ["cpu:0", "cpu:1"]


def report(model):
    return fxsplit.explain(model).to_dict()


def devices_of(model):
    return {str(parameter.device) for parameter in model.parameters()}


def to(device, tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def split(model, devices=TWO, **options):
    """Compile ``model`` with only these options. Also return an untouched copy."""
    reference = copy.deepcopy(model)
    return fxsplit.compile(model, devices=devices, **options), reference


def balanced(model, devices=TWO, **options):
    """``split`` for a model so small that the default planner would keep it on one device, unless it is cut by hand."""
    return split(model, devices, **options if "split_at" in options else {"objective": "memory"} | options)


def count_traces(monkeypatch):
    """A list that gets an item for each trace from now on."""
    traces, run = [], tracing._Tracer.run
    monkeypatch.setattr(tracing._Tracer, "run", lambda *args: traces.append(run(*args)))
    return traces


def loss_of(output):
    """The model's own loss, or one that weighs every element of every result differently."""
    if getattr(output, "loss", None) is not None:
        return output.loss
    floats = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    weights = (torch.linspace(0.5, 1.5, each.numel(), device=each.device).view(each.shape) for each in floats)
    return sum((each * weight).square().mean() for each, weight in zip(floats, weights, strict=True))


def assert_close(got, want, what="the result", floor=1e-6, tolerance=1e-3):
    assert (got is None) == (want is None), f"{what}: only one side is None"
    if want is not None:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: shape or dtype differs"
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        error = (got - want).norm()
        assert error <= tolerance * want.norm() + floor, f"{what}: off by {error:.3g} of {want.norm():.3g}"


def assert_same_state(model, reference):
    """The same keys, weights, buffers and gradients."""
    got, want = model.state_dict(), reference.state_dict()
    assert list(got) == list(want)
    for name in want:
        assert_close(got[name], want[name], name, floor=1e-5)
    largest = max((each.grad.norm().item() for each in reference.parameters() if each.grad is not None), default=0)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, f"the gradient of {name}", floor=1e-5 * largest + 1e-9)


def assert_same_step(model, reference, *args, device="cpu", **kwargs):
    """One forward and backward on both. The split model gets its inputs on ``device``."""
    got, want = model(*to(device, args), **to(device, kwargs)), reference(*args, **kwargs)
    assert type(got) is type(want)
    assert loss_of(got).device == torch.device(device), "results belong on the inputs' device"
    assert_close(loss_of(got), loss_of(want), "the loss")
    assert loss_of(got).requires_grad == loss_of(want).requires_grad
    if loss_of(want).requires_grad:
        loss_of(got).backward()
        loss_of(want).backward()
    assert_same_state(model, reference)
