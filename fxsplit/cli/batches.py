"""The largest batch that fits, found by planning at a few sizes."""

from __future__ import annotations

import math
from collections.abc import Callable

from cost_models.memory import Memory
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.plans import Plan

_MAX_TRIALS = 10
#: The search ends when no batch that is this much larger is expected to fit.
_PRECISION = 1.02
#: A trial aims just short of full, so that rounding does not waste it.
_AIM = 0.998


def largest_batch(leanest: Callable[[int], Plan], batch: int, outcome: Plan | DoesNotFitError) -> int | None:
    """A batch that has been planned, and fits. It is 0 if none does, and None if the model takes no other size.

    Args:
        leanest: Plans for the least memory at a size of batch.
        outcome: What planning gave at the size ``batch``.
    """
    # The fullest device's share of its memory is about linear in the batch, so the last two trials predict the next.
    if isinstance(outcome, Plan):
        fits, too_large, shares = batch, math.inf, _rough_shares(outcome, batch)
        size, shares = max(_where_full(shares), batch + 1), shares[:1]
    else:
        fits, too_large, shares, size = 0, batch, [(batch, _share_needed(outcome))], 1
    for _ in range(_MAX_TRIALS):
        if not fits < size < too_large:
            break
        try:
            shares.append((size, _share(leanest(size))))
            fits = size
        except DoesNotFitError as error:
            shares.append((size, _share_needed(error)))
            too_large = size
        except FxsplitError:
            return None
        size = _where_full(shares)
        if size >= too_large or size <= fits < shares[-1][0]:
            size = int(fits + too_large) // 2
        if size < fits * _PRECISION:
            break
    return fits


def _where_full(shares: list[tuple[int, float]]) -> int:
    """The batch size at which the line through the last two ``(size, share)`` reaches full memory."""
    (size, share), (last_size, last_share) = shares[-2:]
    slope = (last_share - share) / (last_size - size)
    return int(last_size + (_AIM - last_share) / slope) if slope > 0 else 2 * last_size


def _share(plan: Plan) -> float:
    """The fullest device's share of its memory. The optimizer's update is left out, since it does not grow."""
    pairs = zip(plan.evaluation.memory, plan.solution.problem.devices, strict=True)
    return max(_running_bytes(memory) / max(device.capacity_bytes, 1) for memory, device in pairs)


def _share_needed(error: DoesNotFitError) -> float:
    return error.needed_bytes / max(error.available_bytes, 1)


def _rough_shares(plan: Plan, batch: int) -> list[tuple[int, float]]:
    """Estimates of ``_share`` for no samples and for ``batch``, with even devices and recomputed activations."""
    problem = plan.solution.problem
    costs = [next(filter(None, site.costs)) for site in problem.sites]
    total = Memory.total([cost.recomputing if problem.training else cost.memory for cost in costs])
    capacity_bytes = max(sum(device.capacity_bytes for device in problem.devices), 1)
    fixed_bytes = total.weights + total.gradients + total.optimizer
    return [(0, fixed_bytes / capacity_bytes), (batch, _running_bytes(total) / capacity_bytes)]


def _running_bytes(memory: Memory) -> int:
    return memory.lasting_bytes + memory.activations + memory.transient
