"""Checks at each call the masks that could not be proved causal, and joins the parts that they do not keep apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from fxsplit.passes.attention import hiding_margin
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.current import on_device
from fxsplit.runtime.transfers import transfer

#: A mask's tensor, and the ``hides`` and ``fill`` of its ``passes.attention.Mask``.
MaskValues = tuple[torch.Tensor, bool | None, float]


def cut_where_causal(batch: Batch, checks: Sequence[tuple[Sequence[MaskValues], torch.dtype]]) -> Batch:
    """``batch``, with parts joined wherever a token would see a later part. The host waits for the masks."""
    with torch.no_grad():
        verdicts = [on_device(masks[0][0].device, _safe_cuts, masks, dtype, batch.rows) for masks, dtype in checks]
        is_safe = torch.stack([transfer(each, torch.device("cpu")) for each in verdicts]).all(0).tolist()
    ends = [end for end, safe in zip(accumulate(batch.rows), [*is_safe, True], strict=True) if safe]
    return batch.joined(tuple(end - start for start, end in pairwise([0, *ends])))


def _safe_cuts(masks: Sequence[MaskValues], dtype: torch.dtype, parts: Sequence[int]) -> torch.Tensor:
    """For the cut after each part but the last, whether every query before it gives no weight to any key after it."""
    device = masks[0][0].device
    lowering = torch.zeros((), dtype=dtype, device=device)
    for mask, hides, fill in masks:
        lowering = _masked(lowering, transfer(mask, device), hides, fill)
    # For each query and each part, the most that the masks add to any of that part's keys.
    best = torch.stack([keys.amax(-1) for keys in lowering.split(list(parts), -1)], -1)
    best = best.to(torch.promote_types(best.dtype, torch.float32))
    before, after = best.cummax(-1).values[..., :-1], best.flip(-1).cummax(-1).values.flip(-1)[..., 1:]
    is_hidden = (after == -torch.inf) | (before - after >= hiding_margin(dtype, (mask.dtype for mask, _, _ in masks)))
    ends = list(accumulate(parts))[:-1]
    return torch.stack([is_hidden[..., :end, cut].all() for cut, end in enumerate(ends)])


def _masked(scores: torch.Tensor, mask: torch.Tensor, hides: bool | None, fill: float) -> torch.Tensor:
    if hides is None:
        return scores + mask if scores.dim() else mask
    filled = scores.new_full((), fill)
    return torch.where(mask, filled, scores) if hides else torch.where(mask, scores, filled)
