"""Made-up results for ops that fake tensors cannot run, or that need real values."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from fxsplit._compat.torch_private import GROUPED_MM, OpOverload, unset_fake_temporarily
from fxsplit.capture.audit.provenance import FallbackReason
from fxsplit.capture.ops import tensors_of
from fxsplit.capture.program import bind
from fxsplit.capture.sizes import example_of
from fxsplit.trees import map_tensors

#: After this many guesses the answer to "is it true?" starts to change, which ends `while` loops.
_PATIENCE = 64
_TINY = 8
_RECURRENT = {getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


def run_fake(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], *, autocast: bool) -> Any:
    """The results of ``op`` on fake tensors."""
    if op in _RECURRENT and not (autocast and args[0].is_cpu):
        results = _recurrent_results(named := bind(op, args, kwargs))
        return tuple(map(torch.Tensor.to, results, _recurrent_dtypes(op, named))) if autocast else results
    if op is GROUPED_MM and (args[0].dim(), args[1].dim()) == (2, 3):
        # torch's rule for this op's shapes refuses dtypes that its kernels take.
        return args[0] @ args[1][0]
    return op(*args, **kwargs)


def _recurrent_results(named: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """cuDNN's path asks for the weights' addresses, and the plain one would fix the sequence's length."""
    sequence, states = named["input"], tensors_of(named["hx"])
    # Results that are made from this have the dtype and the need for a gradient that the real ones have.
    scalar = sum(each.sum() for each in (sequence, *states, *named["params"]))
    steps, batch = sequence.shape[1::-1] if named["batch_first"] else sequence.shape[:2]
    output = sequence.new_empty(steps, batch, states[0].shape[-1] * (1 + named["bidirectional"])) + scalar
    finals = (state.new_empty(state.shape) + scalar for state in states)
    return output.transpose(0, 1) if named["batch_first"] else output, *finals


def _recurrent_dtypes(op: OpOverload, named: dict[str, Any]) -> list[torch.dtype]:
    """The dtypes of a recurrent op's results under the present autocast, from a real run of one tiny layer."""
    sequence, states, weight = named["input"], tensors_of(named["hx"]), named["params"][0]
    rows = _TINY * (weight.shape[0] // states[-1].shape[-1])
    with unset_fake_temporarily(), torch.no_grad():
        step, *hx = (torch.zeros(1, 1, _TINY, dtype=each.dtype, device=each.device) for each in (sequence, *states))
        weights = [torch.zeros(rows, _TINY, dtype=weight.dtype, device=weight.device) for _ in range(2)]
        results = op(step, hx if len(hx) > 1 else hx[0], weights, False, 1, 0.0, False, False, False)
    return [each.dtype for each in results]


class Guesser:
    """Conditions are taken to be false, which passes most checks for bad input, but true on the lines ``true_at``.

    Attributes:
        conditions: Where the model has asked whether a tensor is true.
    """

    def __init__(self, true_at: Collection[str] = ()) -> None:
        self.conditions: list[FallbackReason] = []
        self._true_at, self._count = true_at, 0

    def guess(self, op: OpOverload, args: Any, kwargs: dict[str, Any], where: FallbackReason | None = None) -> Any:
        """Run ``op`` on small real stand-ins, and return fakes shaped like its results."""
        self._count += 1
        device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
        truth = self._count % 2 == 0 if self._count > _PATIENCE else where is not None and where.source in self._true_at

        def stand_in(fake: torch.Tensor) -> torch.Tensor:
            shape = [example_of(size) for size in fake.shape]
            # Masks select everything.
            value = truth if fake.dtype == torch.bool and all(size == 1 for size in shape) else 1
            return torch.full((), value, dtype=fake.dtype).expand(shape)

        with unset_fake_temporarily():
            real_args, real_kwargs = map_tensors(stand_in, (args, kwargs))
            result = op(*real_args, **real_kwargs)
        if isinstance(result, bool) and where is not None:
            self.conditions.append(where)
        if op.__name__.partition(".")[0].endswith("_"):
            return args[0]

        def like(real: torch.Tensor) -> torch.Tensor:
            fake = torch.empty(real.shape, dtype=real.dtype, device=device)
            return fake.requires_grad_(args[0].requires_grad and real.is_floating_point()).clone()

        return map_tensors(like, result)
