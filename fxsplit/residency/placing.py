"""Carries out a plan's placement of a model, and of the models that depend on it: its copies and its peers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import Guard
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.integrations import stored_bytes
from fxsplit.interrupts import with_cleanup
from fxsplit.plans import Plan
from fxsplit.residency.capacity import capacities
from fxsplit.residency.ledger import LEDGER, Account, weights_bytes
from fxsplit.residency.moving import move, planned_homes, provisional_homes
from fxsplit.residency.optimizer_state import align_at_each_step, live_optimizers
from fxsplit.residency.streamed_weights import shelves_for, streamed_by
from fxsplit.runtime.streaming.loader import Streamed

T = TypeVar("T")

#: A model whose peers have given way this often will need them to at every turn.
_TURNS = 3


def place(account: Account, plan: Plan | None) -> None:
    """Move the weights to where ``plan`` has them. Without one, spread them in proportion to the devices' memory."""
    model, options = account.model, account.options
    check_has_values(model)
    if account.members is None:
        LEDGER.collect_garbage(model, options.devices)
    homes = planned_homes(model, plan, options.devices) if plan else provisional_homes(model, options, _room(account))
    # If this is interrupted, the next call places the model again.
    account.members = None
    streamed = streamed_by(plan, model, homes, options)
    move(model, {name: home.location for name, home in homes.items()}, shelves_for(streamed, plan, model, options))
    account.plan, account.upcoming, account.streamed, account.has_moved = plan, None, streamed, True
    account.homes = {id(tensor): homes[name].name for name, tensor in named_tensors(model)}
    account.forget_calls()
    align_at_each_step(model)
    account.on_placed()
    account.members = _guard_members(model)


def check_has_values(model: nn.Module, fix: str = "Pass weights= with a checkpoint.") -> None:
    if empty := next((name for name, tensor in named_tensors(model) if tensor.is_meta), None):
        raise FxsplitError(f"{empty} is on the meta device and has no values. {fix}")


def _guard_members(model: nn.Module) -> Guard:
    tables = [vars(module)[table] for module in model.modules() for table in ("_parameters", "_modules")]
    # TorchScript keeps its members in C++, where they cannot be replaced.
    tables = [table for table in tables if isinstance(table, dict)]
    # module.compile() overwrites the attribute through which a module's calls reach fxsplit.
    routes = [functools.partial(vars(module).get, private.CALL_OVERRIDE) for module in model.modules()]
    # Not requires_grad, which adapters switch twice in each step of DPO.
    return Guard(tables, routes, tensors=model.parameters(), metadata=("shape", "dtype", "device"))


def update_relatives(account: Account) -> None:
    """After a move, bring the model's copies along, and have its peers check their calls again."""
    for peer in LEDGER.peers_of(account.model):
        peer.budgets = []
    account.has_moved, plan = False, account.plan
    for copy in LEDGER.copies_of(account.model) if plan else ():
        assert plan is not None
        if not LEDGER.is_idle(copy):
            # The model's next call tries again.
            account.has_moved = True
        elif copy.plan is None or copy.plan.weights != plan.weights:
            try:
                place(copy, plan)
            except FxsplitError as error:
                copy.original = None
                warn(f"A copy of the {plan.model} could not follow it, so their weights are apart. {error}")


# ---- the models of a diffusers pipeline ----------------------------------------------------------


def with_peers_aside(account: Account, action: Callable[[], T]) -> T:
    """Run ``action``, which places the model, with its peers off the devices. They are then placed around it."""
    peers = sorted(LEDGER.peers_of(account.model), key=lambda each: -weights_bytes([each.model]).total())

    def alone() -> T:
        for peer in filter(LEDGER.is_idle, peers):
            peer.members = None
            move(peer.model, {name: CPU for name, _ in named_tensors(peer.model)})
            peer.plan, peer.upcoming, peer.streamed = None, None, Streamed()
        return action()

    result = with_cleanup(alone, functools.partial(place_provisionally, peers))
    account.times_peers_gave_way += 1
    if account.times_peers_gave_way == _TURNS:
        warn(
            f"The pipeline's other models keep moving to make room for its {type(account.model).__name__}, which is "
            "slow. Add a device, pass offload=True, or use smaller images, tiling or a smaller batch."
        )
    return result


def place_provisionally(peers: Sequence[Account]) -> None:
    """A model for which no room is left waits on the host until its next call."""
    for peer in peers:
        with contextlib.suppress(DoesNotFitError):
            if peer.members is None and LEDGER.is_idle(peer):
                place(peer, peer.plan)


def _room(account: Account) -> list[int] | None:
    """What each device has for the model's weights beside its peers and their calls; None if it has no peers."""
    model, options = account.model, account.options
    if not (peers := LEDGER.peers_of(model)):
        return None
    claims = LEDGER.claims(model, live_optimizers())
    claimed = claims.lasting + claims.working
    room = capacities(options, weights_bytes([model]), claimed, weights_bytes([each.model for each in peers]) + claimed)
    needed_bytes = sum(stored_bytes(tensor) for _, tensor in named_tensors(model))
    if needed_bytes > sum(room) and not options.offload:
        message = f"{type(model).__name__} would run out of memory. Pass offload=True, or add a device."
        raise DoesNotFitError(message, needed_bytes, sum(room))
    return room
