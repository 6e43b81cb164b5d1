"""What happens when a call runs out of memory although its plan said that it fits."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.program import Program, base_of, writes
from fxsplit.errors import DoesNotFitError, warn
from fxsplit.frontend.dispatch import GraphCall
from fxsplit.residency.call_planner import Planner
from fxsplit.residency.demand import Demand
from fxsplit.residency.deployment import Deployment
from fxsplit.residency.request import Request


@dataclass(frozen=True)
class Attempt:
    """A call that is ready to ``run``. ``demand`` is None if it gets no plan of its own, as a single layer's call."""

    route: GraphCall | Fallback
    demand: Demand | None
    run: Callable[[], Any]


def with_second_try(deployment: Deployment, request: Request, prepare: Callable[[], Attempt]) -> Any:
    """Run a call. If memory runs out, run it once more under the leanest plan, unless that would repeat an effect."""
    for is_first in (True, False):
        attempt, advice = None, "Use a smaller batch, or free some of the devices' memory."
        try:
            attempt = prepare()
            leaves = _leaves(attempt.route) if request.is_train_step else []
            had_gradients = any(leaf.grad is not None for leaf in leaves)
            return attempt.run()
        except torch.OutOfMemoryError as error:
            # The error is not kept, since its traceback holds the call's tensors.
            cause = str(error).partition("\n")[0]
        gc.collect()
        if attempt is None or attempt.demand is None:
            break
        if not had_gradients:
            for leaf in leaves:
                leaf.grad = None
        elif request.is_train_step:
            advice += " The gradients hold a part of this step: zero them."
        if not is_first:
            break
        deployment.failed = attempt.demand
        if had_gradients or not _is_repeatable(deployment, request, attempt.route):
            advice += " The call was not repeated, as it has effects; the next one gets a plan that needs less memory."
            break
        warn(f"fxsplit tries the call again, with a plan that needs less memory. {cause}")
    raise DoesNotFitError(f"{type(deployment.model).__name__} ran out of memory. {advice} The device said: {cause}")


def _leaves(route: GraphCall | Fallback) -> list[torch.Tensor]:
    """The tensors to whose gradients a training step adds."""
    program = route.entry.program if isinstance(route, GraphCall) else None
    return [each for each in program.tensors.values() if each.requires_grad and each.is_leaf] if program else []


def _is_repeatable(deployment: Deployment, request: Request, route: GraphCall | Fallback) -> bool:
    """Whether a part of the call may have run without anything but its result showing that."""
    if isinstance(route, Fallback):
        if request.is_train_step:
            return False
        planner = Planner(deployment.model, deployment.options, request)
        if planner.program is None or planner.traced is None:
            return False
        return planner.traced.redo is None and planner.traced.change is None and _is_pure(planner.program)
    program = route.entry.program
    assert program is not None
    if request.is_train_step:
        tensors = [each for each in (*program.tensors.values(), *request.inputs.tensors) if each.requires_grad]
        if len(tensors) > len(_leaves(route)) or any(map(private.has_gradient_hooks, tensors)):
            return False
    return route.entry.redo is None and _is_pure(program)


def _is_pure(program: Program) -> bool:
    written = (base_of(target) for node in program.ops for target in writes(node))
    return not program.doubts and all(base.op == "call_function" for base in written)
