"""Puts fxsplit's attributes on a model and its submodules, and takes them off again."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.tracing import named_tensors
from fxsplit.frontend import overrides, wrappers
from fxsplit.frontend.generate import Generate
from fxsplit.residency.aliases import leave_host_aliases
from fxsplit.residency.ledger import LEDGER, Account
from fxsplit.residency.snapshots import protect_snapshots


class Patcher:
    """Each method may be run again after an interruption, and then finishes its work.

    Attributes:
        replaced: The ``forward`` that the instance had of its own, if it had one.
    """

    def __init__(self, account: Account, handler: overrides.Handler, replaced: Callable[..., Any] | None) -> None:
        self._account, self._model, self._handler, self.replaced = account, account.model, handler, replaced
        self._routed: list[nn.Module] = []
        # A copy of the model is never attached.
        protect_snapshots(account)

    def attach(self) -> None:
        members = vars(self._model)
        self.route()
        if members.get(overrides.STATE) is not self._handler:
            leave_host_aliases(self._model)
            self.replaced = members.get("forward")
            forward, convert = overrides.CompiledForward(self._model), overrides.CompiledApply(self._model)
            members.update({overrides.STATE: self._handler, "forward": forward, private.CONVERT: convert})

    def detach(self) -> None:
        members = vars(self._model)
        self._unroute([*self._routed, *self._model.modules()])
        # A library may have wrapped forward since. Its wrapper then finds no state, and calls the class's.
        if isinstance(members.get("forward"), overrides.CompiledForward):
            if self.replaced is None:
                del members["forward"]
            else:
                members["forward"] = self.replaced
        LEDGER.close(self._account)
        protect_snapshots(self._account, False)
        members.pop(private.CONVERT, None)
        members.pop(overrides.STATE, None)
        integrations.withdraw(self._model)

    def route(self, self_contained: Collection[nn.Module] = ()) -> None:
        """Send the calls of the model's present submodules to the handler. Of nested splits, the outermost wins.

        A ``self_contained`` module is on one device and can run alone, so keeping it does not keep the whole model.
        """
        modules = list(self._model.modules())
        for module in modules:
            if (inner := vars(module).get(overrides.STATE)) not in (None, self._handler):
                inner.patcher.detach()
        integrations.take_over(self._model)
        routed = [module for module in modules if _holds_tensors(module)]
        # Another thread may be in a call, so a module that stays is never without its route.
        self._unroute({*self._routed, *modules}.difference(routed))
        self._routed = routed
        for module in routed:
            overrides.route_calls(module, self._handler, weakly=module in self_contained)
            if integrations.can_generate(module):
                vars(module).setdefault("generate", Generate(module))
            wrappers.route_methods(module)
        wrappers.watch_for_wrappers()
        integrations.announce(self._model)
        protect_snapshots(self._account, any(tensor.is_cpu for _, tensor in named_tensors(self._model)))

    def _unroute(self, modules: Collection[nn.Module]) -> None:
        for module in modules:
            if overrides.handler_of(module) in (self._handler, None):
                overrides.unroute_calls(module)


def _holds_tensors(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None
