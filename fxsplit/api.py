"""The public functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, overload

import torch
from torch import nn
from torch.fx import GraphModule

from fxsplit import integrations
from fxsplit._compat.dynamo import unwrapped
from fxsplit.backends.names import parse_devices
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import backend_at
from fxsplit.errors import FxsplitError, warn
from fxsplit.frontend import training
from fxsplit.frontend.peers import compile_pipeline, compiled_models
from fxsplit.frontend.saving import _rebuild as _rebuild
from fxsplit.frontend.split import Split, split_of
from fxsplit.frontend.standalone import standalone
from fxsplit.integrations import Lengths
from fxsplit.interrupts import with_lock
from fxsplit.options import Options, Settings, check_names, load_catalogue, parse_options
from fxsplit.plans import Plan
from fxsplit.report import Report
from fxsplit.residency.call_planner import CallPlanner, check_plan
from fxsplit.residency.ledger import LEDGER
from fxsplit.residency.moving import planned_homes, provisional_homes
from fxsplit.residency.placing import check_has_values
from fxsplit.residency.request import Request
from fxsplit.residency.streamed_weights import load_weights, streamed_by
from fxsplit.weights.takeover import take_back_weights

M = TypeVar("M", bound=nn.Module)
Pipeline = TypeVar("Pipeline", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type[nn.Module])


@overload
def compile(
    model: M,
    /,
    *,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[Settings],
) -> M: ...
@overload
def compile(model: Class, /, **options: Unpack[Settings]) -> Class: ...
@overload
def compile(pipeline: Pipeline, /, **options: Unpack[Settings]) -> Pipeline: ...
@overload
def compile(**options: Unpack[Settings]) -> Callable[[Class], Class]: ...


def compile(
    model: Any = None, /, *, example_args: Any = None, example_kwargs: Any = None, **options: Unpack[Settings]
) -> Any:
    """Spread ``model`` over devices, in place, and return it. On a class, do so for each of its instances.

    With example inputs it plans at once, and otherwise at the first call. ``model`` may also be a diffusers
    pipeline, whose models then share the devices.

    Args:
        devices: Such as ``["cuda:0", "cuda:1"]`` or ``"cpu:0,cpu:1"``. By default, every accelerator.
        objective: ``"time"`` for the shortest step, or ``"memory"`` for the lowest share of any device's memory.
        max_memory: Such as ``{"cuda:0": "10GiB"}``. By default, what is free less 5%.
        microbatches: ``"auto"`` or a count.
        split_at: Cuts by hand: the modules, or indices of a ``Sequential``, at which later stages begin.
        pin: The device or devices that each named module may use.
        keep_together: Names or classes of modules that no cut may enter.
        optimizer: The optimizer, or its class, whose state needs room. By default, AdamW.
        recompute: Whether to recompute activations in backward; ``"auto"`` does where that makes the plan fit.
        mode: ``"auto"``; ``"graph"`` to raise instead of running eagerly; or ``"eager"``.
        plan: A ``Plan`` or its file, applied without solving.
        weights: For a model built on ``meta``: a safetensors file or folder, a hub name, or ``{submodule: source}``.
        shard: Whether devices may work on one layer together, each on its share of the samples, rows or tokens.
            ``True`` makes them all one group, and ``"auto"`` does what is fastest.
        offload: Whether weights may stay on the host, and be streamed to the device that uses them.
        replay: Whether the steps of ``generate`` may be recorded as CUDA graphs, and replayed.
    """
    check_names(options)
    if model is None:
        return functools.partial(compile, example_args=example_args, example_kwargs=example_kwargs, **options)
    if isinstance(model, type) and issubclass(model, nn.Module):
        if example_args is not None or example_kwargs is not None:
            raise FxsplitError("A decorated class plans at each instance's first call. Leave out the example inputs.")
        if options.get("weights") is not None:
            raise FxsplitError("A decorated class takes no weights. Pass them to fxsplit.compile with an instance.")
        return _decorate(model, options)
    if (inner := unwrapped(model)) is not model:
        compile(inner, example_args=example_args, example_kwargs=example_kwargs, **options)
        return model
    if integrations.is_pipeline(model):
        if example_args is not None or example_kwargs is not None:
            raise FxsplitError("A pipeline's models plan at their first calls. Leave out the example inputs.")
        compile_pipeline(model, options)
        return model

    # Whatever can fail comes before the first change to the model.
    parsed = parse_options(_checked(model), options)
    if not parsed.may_stream:
        integrations.check_not_offloaded(model)
    # The source is not kept, so that a copy of the model never reads it again.
    source = options.pop("weights", None)
    has_example = example_args is not None or example_kwargs is not None
    inputs = example_inputs(model, example_args, example_kwargs) if has_example else None
    planned, traced = parsed.plan, None
    origins = {**take_back_weights(model), **(earlier.account.origins if (earlier := split_of(model)) else {})}
    if source is not None or inputs is not None:
        LEDGER.collect_garbage(model, parsed.devices)
    backend = backend_at(*(device.location for device in parsed.devices))
    with contextlib.nullcontext() if source is None else backend.open_weights(model, source, parsed.allowed) as weights:
        given = weights.origins() if weights is not None and parsed.may_stream else {}
        parsed = dataclasses.replace(parsed, origins={**origins, **given})
        if planned is not None:
            check_plan(planned, model, parsed)
        elif inputs is not None:
            planner = planner_for(model, inputs, parsed)
            planned, traced = planner.plan(), planner.traced
        if planned is not None and parsed.mode == "graph" and planned.eager:
            raise FxsplitError(f'The model cannot run as a graph: {planned.eager}. Change that, or use mode="auto".')
        if weights is not None:
            homes = planned_homes(model, planned, parsed.devices) if planned else provisional_homes(model, parsed)
            load_weights(weights, homes, streamed_by(planned, model, homes, parsed), given)
    check_has_values(model)

    # A copy of the model must need neither the user's optimizer nor the plan's file.
    split = Split(
        model, options | {"optimizer": parsed.optimizer, "plan": parsed.plan}, planned, origins=parsed.origins
    )
    before = [tensor.device for _, tensor in named_tensors(model)]
    try:
        split.patcher.attach()
        # Weights that are still views of their files are read now, as far as the host has room.
        if planned is not None or parsed.origins:
            with_lock(LEDGER.lock, functools.partial(split.follow_changes, place_unplanned=True))
    except BaseException:
        # Moving the weights is all or nothing. If they have moved, the model is split.
        if before == [tensor.device for _, tensor in named_tensors(model)]:
            split.patcher.detach()
        raise
    if inputs is not None:
        split.with_ticket(functools.partial(split.prepare, Request(model, split.forward, inputs), traced))
    return model


def plan(
    model: nn.Module,
    /,
    *,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    link: str | None = None,
    catalogue: str | os.PathLike[str] | None = None,
    **options: Unpack[Settings],
) -> Plan:
    """Plan as ``compile`` would, without touching the model. The model and the inputs may be on ``meta``.

    ``devices`` may also name hardware that is not here, such as ``"2x Titan Xp"``. Its times are estimated.

    Args:
        link: What connects such devices, such as ``"nvlink"``. By default, PCIe.
        catalogue: A TOML file of more cards and links.
    """
    model = unwrapped(model)
    parsed = parse_options(_checked(model), options, load_catalogue(catalogue), link)
    inputs = example_inputs(model, example_args, example_kwargs)
    LEDGER.collect_garbage(model, parsed.devices)
    planner = planner_for(model, inputs, parsed, later=())
    if (program := planner.program) is not None and program.error:
        warn(
            f"The model {program.fallback_reasons[-1]}, so the plan balances its weights, and its times and "
            "activations are guesses. For real figures, compile the model, call it once, and explain it."
        )
    return planner.plan()


@functools.singledispatch
def explain(model: nn.Module | Plan, /) -> Report:
    """Where a compiled model or a plan is cut, and why: to print, to show in a notebook, or ``to_dict()``."""
    if isinstance(model, Plan):
        return Report(model)
    if integrations.is_pipeline(model):
        return explain(integrations.denoiser_of(model))
    split = _split(model)
    if split.plan is None:
        raise FxsplitError("The model has no plan yet. Call it once, or pass example_args to fxsplit.compile.")
    # A plan that was made after a call takes effect at the next one.
    return Report(upcoming.plan if (upcoming := split.account.upcoming) else split.plan, split.last_call)


def graph_module(model: nn.Module, /) -> GraphModule:
    """The latest graph, unpipelined. It is called like ``forward``, and uses the model's own parameters."""
    split = _split(model)
    if split.last_graph is None:
        why = split.last_call and split.last_call.reason
        raise FxsplitError(f"The model has no graph: {why or 'call it once, or pass example_args to fxsplit.compile'}.")
    return standalone(*split.last_graph, split.forward)


@functools.singledispatch
def train_step(
    model: nn.Module,
    /,
    *args: Any,
    target: Any = None,
    loss_fn: Callable[..., torch.Tensor] | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    """``loss_fn(model(*args, **kwargs), target).backward()`` in less memory. Returns the loss, detached.

    Without ``loss_fn``, the model's own result is the loss, or has it as ``loss``.
    """
    return training.train_step(model, _split(model), args, kwargs, target, loss_fn)


@functools.singledispatch
def clip_grad_norm_(model: nn.Module, /, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """``torch.nn.utils.clip_grad_norm_`` over all of a model's stages. Returns the norm before clipping."""
    norm = nn.utils.clip_grad_norm_(_checked(model).parameters(), max_norm, norm_type)
    # A norm that is on another machine comes here.
    return norm.cpu() if norm.is_cpu else norm


def restore(model: M, /, device: str | torch.device = "cpu") -> M:
    """Make a compiled model plain again, with all of it on ``device``."""
    (target, *others) = parse_devices(device)
    if others or not target.backend.runs_python:
        raise FxsplitError(f"restore takes one device of this machine; got {device!r}.")
    if integrations.is_pipeline(model):
        for each in compiled_models(model):
            restore(each, device)
        return model
    _split(model).restore(model, target.location)
    return model


def _decorate(kind: Class, settings: Settings) -> Class:
    initialize = kind.__init__

    @functools.wraps(initialize)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        Split(self, settings).patcher.attach()

    kind.__init__ = __init__  # type: ignore[method-assign]
    return kind


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise FxsplitError(f"fxsplit works on a torch.nn.Module; got {type(model).__name__}. Pass options by name.")
    return model


def _split(model: nn.Module) -> Split:
    """The model's split, or that of the one model that it wraps, as PEFT's do."""
    splits = [split for module in _checked(model).modules() if (split := split_of(module))]
    if not splits or (split_of(model) is None and len(splits) > 1):
        raise FxsplitError(f"This {type(model).__name__} is not compiled. Call fxsplit.compile on it first.")
    return splits[0]


def example_inputs(model: nn.Module, args: Any, kwargs: Any) -> Inputs:
    if args is None and kwargs is None:
        raise FxsplitError("A plan is for inputs of a certain size. Pass example_args or example_kwargs.")
    if not isinstance(kwargs, Mapping | None):
        raise FxsplitError(f"example_kwargs must be a dict; got {type(kwargs).__name__}.")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    return Inputs.of(args, dict(kwargs or {}), with_counters=True)


def planner_for(
    model: nn.Module, inputs: Inputs, options: Options, lengths: Lengths | None = None, **fields: Any
) -> CallPlanner:
    """Raises if the model rejects the inputs. ``fields`` are the planner's other attributes."""
    split = split_of(model)
    request = Request(model, split.forward if split else model.forward, inputs, lengths=lengths)
    planner = CallPlanner(model, options, request, **fields)
    if (program := planner.program) is not None and program.rejected:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in zip(inputs.names(), inputs.shapes, strict=True))
        raise FxsplitError(
            f"The model rejects the example inputs ({shapes}): it {program.fallback_reasons[0]}"
        ) from program.error
    return planner
