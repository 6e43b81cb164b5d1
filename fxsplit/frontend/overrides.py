"""How calls and conversions of a compiled model reach fxsplit, while its class stays as it was."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from fxsplit._compat import dynamo
from fxsplit._compat.torch_private import CALL, CALL_OVERRIDE, CONVERT
from fxsplit.capture.inputs import Inputs
from fxsplit.errors import warn
from fxsplit.frontend.saving import Saved
from fxsplit.residency.aliases import leave_host_aliases
from fxsplit.residency.snapshots import protect_snapshots
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.runtime.returned import results_to

#: The attribute of a compiled model that holds its ``Split``. Pickled models store this name.
STATE = "_fxsplit"


class Handler(Protocol):
    """What a module's calls are sent to: the ``Split`` of its model."""

    def call(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class Method(Saved):
    """Stands in for a module's method ``__name__``. Unlike a bound method, it survives pickling."""

    __name__: str

    def __init__(self, module: nn.Module) -> None:
        self.__self__: Any = module

    def to_saved(self) -> tuple[Any, ...]:
        return (self.__self__,)

    @property
    def original(self) -> Callable[..., Any]:
        return getattr(type(self.__self__), self.__name__).__get__(self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)


class CompiledForward(Method, part="forward"):
    """A compiled model's ``forward``."""

    __name__ = "forward"

    @dynamo.entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (handler := vars(self.__self__).get(STATE)) is None:
            return self.original(*args, **kwargs)
        return handler.call(self.__self__, handler.forward, args, kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What accelerate wraps in autocast, and binds to the model again."""

        @functools.wraps(type(self.__self__).forward)
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return CompiledForward(model)(*args, **kwargs)

        unbound: Any = forward
        unbound.__signature__ = inspect.signature(type(self.__self__).forward)
        # Accelerate follows __wrapped__ to undo its own wrapping, and would undo this too.
        del unbound.__wrapped__
        return unbound


class CompiledApply(Method, part="convert"):
    """A compiled model's ``_apply``, which is behind ``to``, ``cuda`` and ``half``. It changes dtypes only."""

    __name__ = CONVERT

    def __call__(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        refused: list[torch.device] = []

        def in_place(tensor: torch.Tensor) -> torch.Tensor:
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            sample = function(empty)
            # A tensor on another machine has a device that no tensor here can have.
            if sample.device == empty.device == tensor.device or tensor.is_meta:
                return function(tensor)
            if sample.device != empty.device:
                refused.append(sample.device)
            return tensor.to(sample.dtype)

        self.original(in_place, recurse)
        if refused:
            leave_host_aliases(self.__self__)
            if split := handler_of(self.__self__):
                protect_snapshots(split.account)
            warn(
                f"The model is split by fxsplit, so it was not moved to {refused[0]}. Its inputs may be on any "
                f'device. To undo the split, call fxsplit.restore(model, "{refused[0]}").'
            )
        return self.__self__


class _Route:
    """Sends ``module(...)`` to the handler, which keeps the whole model alive unless it is held weakly.

    Attributes:
        __wrapped__: What ``module.compile()`` had put in its place.
    """

    def __init__(self, handler: Handler, module: nn.Module, weakly: bool) -> None:
        self.module, self._handler, self._kept = module, weakref.ref(handler), None if weakly else handler
        earlier = vars(module).get(CALL_OVERRIDE)
        self.__wrapped__: Callable[..., Any] | None = earlier.__wrapped__ if isinstance(earlier, _Route) else earlier
        self._compiler = dynamo.compiler_of(self.__wrapped__)

    @property
    def handler(self) -> Handler | None:
        return self._handler()

    @dynamo.entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self.module, CALL)
        if (handler := self._handler()) is not None:
            # The model's own hooks run outside its graph, so its call reaches the handler only through ``forward``.
            is_model = isinstance(vars(self.module).get("forward"), CompiledForward)
            call = (
                functools.partial(function, *args, **kwargs)
                if is_model
                else functools.partial(handler.call, self.module, function, args, kwargs)
            )
            return call() if self._compiler is None else dynamo.under(self._compiler, call)
        # The rest of the model is gone, and this part still takes inputs from any device.
        device = Inputs.of(args, kwargs).device
        devices = {tensor.device for tensor in (*self.module.parameters(), *self.module.buffers())}
        if devices <= {device}:
            return function(*args, **kwargs)
        mode = Colocate({*devices, device} if device else devices)
        return results_to(device, mode.run(functools.partial(function, *args, **kwargs)))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of one layer is a plain layer, and must not bring the whole model with it.
        return type(None), ()


def route_calls(module: nn.Module, handler: Handler, *, weakly: bool = False) -> None:
    """A route that exists is kept, since a guard may be watching all of the module's attributes."""
    route = vars(module).get(CALL_OVERRIDE)
    if isinstance(route, _Route) and route.handler is handler and route.module is module:
        route._kept = None if weakly else handler
    else:
        vars(module)[CALL_OVERRIDE] = _Route(handler, module, weakly)


def handler_of(module: nn.Module) -> Any:
    """The split that ``module`` is a part of, if there is one."""
    return vars(module).get(STATE) or getattr(vars(module).get(CALL_OVERRIDE), "handler", None)


def unroute_calls(module: nn.Module) -> None:
    """Undo ``route_calls``, and remove the stand-ins for methods such as ``generate``."""
    if isinstance(call := vars(module).get(CALL_OVERRIDE), _Route):
        if call.__wrapped__ is None:
            del vars(module)[CALL_OVERRIDE]
        else:
            vars(module)[CALL_OVERRIDE] = call.__wrapped__
    for name, value in list(vars(module).items()):
        if isinstance(value, Method) and name in {value.__name__, CALL_OVERRIDE} - {"forward", CONVERT}:
            del vars(module)[name]
