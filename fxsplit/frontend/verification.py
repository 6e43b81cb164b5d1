"""Runs a compiled model and its unsplit self on one batch, and compares them."""

from __future__ import annotations

import copy
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit.devices import CPU
from fxsplit.errors import FxsplitError
from fxsplit.frontend.overrides import STATE
from fxsplit.frontend.split import split_of
from fxsplit.integrations import is_cache
from fxsplit.report import Report
from fxsplit.report.quantities import duration
from fxsplit.runtime.draws import drawing_from, random_state
from fxsplit.trees import flatten, reachable_tensors, tensors_in
from fxsplit.weights.origins import FileBacked

TIMED_STEPS = 3

#: Relative to a tensor's norm. The reference runs on the CPU, whose kernels round differently from an accelerator's.
TOLERANCE = 5e-3
TOLERANCE_16_BIT = 5e-2

_DROPOUT_RATE = re.compile(r"drop(out|_prob|_rate|_path)|layerdrop")

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Difference:
    """The largest gap between two elements, and the worst tensor's name and error relative to its norm."""

    largest: float = 0.0
    relative: float = 0.0
    name: str = ""

    def __str__(self) -> str:
        if not self.largest:
            return "identical"
        return f"differ by at most {self.largest:.1e}; {self.name} by {self.relative:.1e} of its norm"


@dataclass(frozen=True, repr=False)
class Verification:
    """What ``verify`` found. It is true if the two models agree up to rounding.

    ``gradients`` is None if nothing needed one. ``predicted_s`` is for the inputs that the plan was made for.
    """

    outputs: Difference
    gradients: Difference | None
    tolerance: float
    measured_s: float
    predicted_s: float

    def __bool__(self) -> bool:
        return all(each.relative <= self.tolerance for each in (self.outputs, self.gradients) if each)

    def __repr__(self) -> str:
        return (
            f"The split model {'agrees with' if self else 'DIFFERS from'} the unsplit one "
            f"(tolerance {self.tolerance:.0e}).\n"
            f"Outputs    {self.outputs}\n"
            f"Gradients  {self.gradients or 'not computed'}\n"
            f"Step       {duration(self.measured_s)} measured, {duration(self.predicted_s)} predicted"
        )


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Run one batch through the compiled ``model`` and through an unsplit copy on the CPU, with dropout off.

    Gradients are compared too, unless grad is disabled. The model, the inputs and the random state stay as they were.
    """
    if not isinstance(model, nn.Module) or (state := split_of(model)) is None:
        raise FxsplitError("verify needs a compiled model. Call fxsplit.compile(model, devices=...) first.")
    inputs, with_grad = (args, kwargs), torch.is_grad_enabled()
    devices = [*(each.location for each in state.options.devices), *(each.device for each in _tensors(inputs))]
    accelerators = {device for device in devices if device.type != "cpu"}
    kinds = ["cpu", *(device.type for device in accelerators)]
    cast_to = next((torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)), None)
    same_draws_after = drawing_from({device: random_state(device) for device in (CPU, *accelerators)})
    # Copies made in inference mode could not be traced.
    with same_draws_after, torch.inference_mode(False), torch.set_grad_enabled(with_grad):
        # The split copy shares the weights' memory, because the model may fill its devices.
        split = _twin(model, torch.Tensor.detach)
        whole = _twin(model, lambda weight: weight.detach().to("cpu", copy=True))
        vars(whole)[STATE].restore(whole, CPU)
        with torch.autocast("cpu", dtype=cast_to, enabled=cast_to is not None):
            _remove_randomness(split, whole, inputs)
            want_outputs, want_gradients = _results(whole, _fresh(inputs, "cpu"))
        outputs, gradients = _results(split, _fresh(inputs))
        measured_s = statistics.median(_timed_step_s(split, _fresh(inputs), accelerators) for _ in range(TIMED_STEPS))
    has_16_bits = cast_to is not None or any(weight.element_size() <= 2 for weight in model.parameters())
    return Verification(
        outputs=_difference(outputs, want_outputs),
        gradients=_difference(gradients, want_gradients, shared_floor=True) if gradients or want_gradients else None,
        tolerance=TOLERANCE_16_BIT if has_16_bits else TOLERANCE,
        measured_s=measured_s,
        predicted_s=Report(vars(split)[STATE].plan).to_dict()["step_time_s"],
    )


def _twin(model: nn.Module, data_of: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy with its own buffers, attributes and gradients, and with dropout off."""
    plain = (weight for weight in model.parameters() if type(weight) in (nn.Parameter, FileBacked))
    memo: dict[int, Any] = {id(weight): nn.Parameter(data_of(weight), weight.requires_grad) for weight in plain}
    # Forward may have left results on a module, and deepcopy refuses a tensor with a history.
    for module in model.modules():
        memo |= {id(each): each.detach().clone() for each in tensors_in(vars(module)) if not each.is_leaf}
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise FxsplitError(f"verify works on copies of the model, and copy.deepcopy failed: {error}") from error
    for module in twin.modules():
        for name, value in vars(module).items():
            label = type(module).__name__.lower() if name == "p" else name
            if isinstance(value, float) and _DROPOUT_RATE.search(label):
                vars(module)[name] = 0.0
    return twin


def _remove_randomness(split: nn.Module, whole: nn.Module, inputs: Any) -> None:
    """Stay in train mode if zero rates were enough, since eval mode would check another graph."""
    if _is_random(whole, inputs):
        split.eval(), whole.eval()
        if _is_random(whole, inputs):
            raise FxsplitError(
                "The model's outputs are random even in eval mode, and a split model draws other numbers. "
                "Pass the noise in as an input to verify it."
            )


def _is_random(model: nn.Module, inputs: Any) -> bool:
    def outputs() -> list[torch.Tensor]:
        args, kwargs = _fresh(inputs, "cpu")
        with torch.no_grad():
            return _tensors(_twin(model, torch.Tensor.detach)(*args, **kwargs), is_cache)

    before = torch.get_rng_state()
    first = outputs()
    return not torch.equal(before, torch.get_rng_state()) and not all(map(torch.equal, first, outputs()))


def _fresh(inputs: Any, device: str | None = None) -> Any:
    """A copy for one call, which may change its arguments in place."""
    copies = {
        id(each): each.detach().to(device or each.device, copy=True).requires_grad_(each.requires_grad)
        for each in _tensors(inputs)
    }
    return copy.deepcopy(inputs, copies)


def _step(model: nn.Module, inputs: Any) -> list[torch.Tensor]:
    """Forward, and backward from every output along a fixed direction, so that no error can cancel in a sum."""
    args, kwargs = inputs
    outputs = _tensors(model(*args, **kwargs), is_cache)
    if ends := [each for each in outputs if each.requires_grad]:
        torch.autograd.backward(ends, [_direction(each) for each in ends])
    return outputs


def _direction(output: torch.Tensor) -> torch.Tensor:
    """Varies along every dimension, so it tells samples apart. Integers make it the same on every device."""
    steps = torch.arange(output.numel(), device=output.device).reshape(output.shape)
    return ((steps.mul_(7919).remainder_(1009) - 504) / (504 * math.sqrt(output.numel() or 1))).to(output.dtype)


def _results(model: nn.Module, inputs: Any) -> tuple[Tensors, Tensors]:
    given = _tensors(inputs)
    outputs = {f"output {index}": each.detach().cpu() for index, each in enumerate(_step(model, inputs))}
    leaves = [*model.named_parameters(), *((f"input {index}", each) for index, each in enumerate(given))]
    return outputs, {name: leaf.grad.to_dense().cpu() for name, leaf in leaves if leaf.grad is not None}


def _timed_step_s(model: nn.Module, inputs: Any, accelerators: Iterable[torch.device]) -> float:
    model.zero_grad()

    def now_s() -> float:
        for device in accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start_s = now_s()
    _step(model, inputs)
    return now_s() - start_s


def _difference(got: Tensors, want: Tensors, shared_floor: bool = False) -> Difference:
    """With ``shared_floor``, a tensor that is only rounding noise beside the others is not held to its own norm."""
    forms = [{(name, each.shape, each.dtype) for name, each in side.items()} for side in (got, want)]
    if unlike := sorted(name for name, _, _ in forms[0] ^ forms[1]):
        return Difference(math.inf, math.inf, unlike[0])
    norms = {name: _wide(each).nan_to_num(0, 0, 0).norm().item() for name, each in want.items()}
    floor = max(1e-3 * max(norms.values(), default=0) * shared_floor, 1e-30)
    each_tensor = []
    for name in want:
        left, right = _wide(got[name]), _wide(want[name])
        same = torch.isclose(left, right, rtol=0, atol=0, equal_nan=True)
        error = (left - right).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)
        if error.numel():
            each_tensor.append(Difference(error.max().item(), error.norm().item() / max(norms[name], floor), name))
    worst = max(each_tensor, key=lambda each: each.relative, default=Difference())
    return Difference(max((each.largest for each in each_tensor), default=0.0), worst.relative, worst.name)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _tensors(tree: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[torch.Tensor]:
    """Also those inside objects of the user's classes."""
    return reachable_tensors(flatten(tree)[0], skip)
