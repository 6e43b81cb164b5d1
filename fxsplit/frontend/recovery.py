"""What happens when a call runs out of memory although its budget said that it fits."""

from __future__ import annotations

import gc

import torch

from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.program import Program, base_of, writes
from fxsplit.errors import DoesNotFitError, warn
from fxsplit.frontend.dispatch import GraphCall
from fxsplit.residency.call_planner import CallPlanner
from fxsplit.residency.ledger import Ticket
from fxsplit.residency.request import Request

_NOT_REPEATED = " The call was not repeated, as it has effects; the next one gets a plan that needs less memory."


class Attempt:
    """One try at a call that is ready to run, with what is needed to try it again."""

    def __init__(self, ticket: Ticket, request: Request, route: GraphCall | Fallback) -> None:
        self._ticket, self._request, self._route = ticket, request, route
        program = route.entry.program if isinstance(route, GraphCall) and request.is_train_step else None
        #: The tensors to whose gradients a training step adds.
        self._leaves = (
            [each for each in program.tensors.values() if each.requires_grad and each.is_leaf] if program else []
        )
        self._had_gradients = any(leaf.grad is not None for leaf in self._leaves)

    def prepare_second_try(self, cause: str, *, is_last: bool) -> None:
        """Have the call planned for the least memory. Raises unless a repeat is known to do nothing twice."""
        gc.collect()
        ticket = self._ticket
        for leaf in () if self._had_gradients else self._leaves:
            leaf.grad = None
        advice = " The gradients hold a part of this step: zero them." if self._had_gradients else ""
        if is_last or ticket.demand is None:
            raise out_of_memory(ticket, cause, advice)
        if self._had_gradients or not self._is_repeatable():
            raise give_up(ticket, cause, advice)
        ticket.account.failures += 1
        ticket.has_failed, ticket.budget = True, None
        warn(f"fxsplit tries the call again, with a plan that needs less memory. {cause}")

    def _is_repeatable(self) -> bool:
        """Whether a part of the call may have run without anything but its result showing that."""
        request, route, account = self._request, self._route, self._ticket.account
        if self._ticket.lengths and request.module is not self._ticket.generates_with:
            return False
        if isinstance(route, Fallback):
            # The model's Python updates a cache layer by layer. A graph does so at its end.
            if request.is_train_step or request.inputs.caches or request.inputs.opaque:
                return False
            planner = CallPlanner(account.model, account.options, request)
            if planner.program is None or planner.traced is None:
                return False
            return planner.traced.effects is None and planner.traced.change is None and _is_pure(planner.program)
        program = route.entry.program
        assert program is not None
        if request.is_train_step:
            tensors = [each for each in (*program.tensors.values(), *request.inputs.tensors) if each.requires_grad]
            if len(tensors) > len(self._leaves) or any(map(private.has_gradient_hooks, tensors)):
                return False
        return route.entry.effects is None and _is_pure(program)


def cause_of(error: torch.OutOfMemoryError) -> str:
    """Only this is kept of the error, since its traceback holds the call's tensors."""
    return str(error).partition("\n")[0]


def give_up(ticket: Ticket, cause: str, advice: str = "") -> DoesNotFitError:
    """The error for a call that cannot be repeated. The next call like it gets the plan that needs the least memory."""
    if ticket.demand is None:
        return out_of_memory(ticket, cause, advice)
    ticket.account.failed = ticket.demand
    ticket.account.failures += 1
    return out_of_memory(ticket, cause, advice + _NOT_REPEATED)


def out_of_memory(ticket: Ticket, cause: str, advice: str = "") -> DoesNotFitError:
    return DoesNotFitError(
        f"{type(ticket.account.model).__name__} ran out of memory. Use a smaller batch, or free some of the devices' "
        f"memory.{advice} The device said: {cause}"
    )


def _is_pure(program: Program) -> bool:
    written = (base_of(target) for node in program.ops for target in writes(node))
    return not (program.fallback_reasons or program.written) and all(base.op == "call_function" for base in written)
