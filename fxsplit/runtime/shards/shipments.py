"""Exchanges between a group's devices. Each device asks for a span of slices, and gets it from whoever holds them.

That covers scattering, gathering, margins and borrowed weights. Copies go on side streams between ``begin`` and
``end``, and gradients return in the opposite order. Autograd would make a node with tensors on several devices wait
for all of them, so each end of a shipment has its own node, and only empty tokens on the host connect those:

    part 0 ──▶ departure ┄┬┄▶ arrival ──▶ part 0, with margins
    part 1 ──▶ departure ┄┴┄▶ arrival ──▶ part 1, with margins
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.devices.torch_copies import Parcel, send, transfer, wait_for_sends
from fxsplit.passes.placements import Placement, Share, Span, Window, overlaps
from fxsplit.runtime.shards.parts import Parts


class Members(NamedTuple):
    """A group's devices, and the fraction of the work that each takes."""

    locations: tuple[torch.device, ...]
    shares: tuple[float, ...]


def begin(
    value: Tensor | Parts, have: Share | None, wanted: Placement | int, members: Members, is_written: bool
) -> Callable[[], Any]:
    """Start an ``Exchange`` of ``value``. The returned function ends it, and gives the result."""
    if have is None and isinstance(wanted, int) and value.device == members.locations[wanted]:  # type: ignore[union-attr]
        return lambda: value
    sources = value.present if isinstance(value, Parts) else [value]
    along = have or (wanted if isinstance(wanted, Share | Window) else None)
    dim, outer = (along.dim, getattr(along, "outer", 1)) if along else (None, 1)
    if dim is not None and outer != 1:
        sources, dim = [each.unflatten(dim, (outer, -1)) for each in sources], dim + 1
    held = list(pairwise(accumulate((1 if dim is None else each.shape[dim] for each in sources), initial=0)))
    if isinstance(wanted, int):
        locations, spans = [members.locations[wanted]], [(0, held[-1][1])]
    else:
        locations, spans = list(members.locations), wanted.spans(held[-1][1], members.shares)
    if spans == held and locations == [each.device for each in sources] and outer == 1:
        return lambda: sources[0] if isinstance(wanted, int) else Parts(sources)
    shipment = _Shipment(sources, dim, held, locations, spans, isinstance(wanted, Window) and wanted.has_zeros)
    tokens = [shipment.depart(index, each, is_written) for index, each in enumerate(sources)]

    def end() -> Any:
        parts = Parts(shipment.arrive(index, tokens) if a < b else None for index, (a, b) in enumerate(spans))
        if dim is not None and outer != 1:
            parts = parts.replaced([part.flatten(dim - 1, dim) for part in parts.present])
        return parts[0] if isinstance(wanted, int) else parts

    return end


def summed(terms: Parts, home: int, members: Members) -> Tensor:
    """The sum of the devices' partial sums, on one of them."""
    stacked = terms.replaced([term.unsqueeze(0) for term in terms.present])
    return begin(stacked, Share(0), home, members, False)().sum(0, dtype=stacked.present[0].dtype)


def settling(locations: Sequence[torch.device], function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function``. Then have the devices wait for their copies, since the caller may change what was sent."""
    try:
        return function(*args)
    finally:
        wait_for_sends(locations)


class _Shipment:
    """The pieces of one exchange, each from a source to a target. Both go by their index.

    With ``owns_gradients``, the targets' gradients are fresh tensors that nothing else reads.
    """

    def __init__(
        self,
        sources: Sequence[Tensor],
        dim: int | None,
        held: Sequence[Span],
        locations: Sequence[torch.device],
        spans: Sequence[Span],
        owns_gradients: bool,
    ) -> None:
        self._dim, self._held, self._locations, self._spans = dim, held, locations, spans
        self._origins, self._shape, self._dtype = [each.device for each in sources], sources[0].shape, sources[0].dtype
        self._pieces, self._owns_gradients = overlaps(held, spans), owns_gradients
        self._parcels: dict[tuple[int | None, int, int], Parcel] = {}

    def depart(self, source: int, tensor: Tensor, is_written: bool) -> Tensor | None:
        """Send a source's pieces. Return its token, if it needs a gradient."""
        for (index, target), span in self._pieces.items():
            if index == source:
                piece, location = self._cut(tensor.detach(), self._held[source], span), self._locations[target]
                piece = piece.clone() if is_written and location != piece.device else piece
                self._parcels[None, source, target] = send(piece, location)
        return _Departure.apply(self, source, tensor) if tensor.requires_grad and torch.is_grad_enabled() else None

    def arrive(self, target: int, tokens: Sequence[Tensor | None]) -> Tensor:
        sources = [source for source, index in self._pieces if index == target]
        pieces = [self._parcels.pop((None, source, target)).open() for source in sources]
        start, stop = self._spans[target]
        before, after = min(stop, 0) - start, stop - max(start, self._held[-1][1])
        pieces = [*self._zeros(before, target), *pieces, *self._zeros(after, target)]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, self._dim or 0)
        awaited = [tokens[source] for source in sources if tokens[source] is not None]
        return _Arrival.apply(self, target, [whole], *awaited) if awaited else whole

    def return_gradient(self, target: int, gradient: Tensor) -> None:
        is_plain = not torch.is_grad_enabled() and not private.is_vmapped(gradient)
        for (source, index), span in self._pieces.items():
            if index == target:
                piece, origin = self._cut(gradient, self._spans[target], span), self._origins[source]
                # Autograd may add into the gradient while a side stream still reads it, so a copy is sent.
                is_sent = is_plain and origin != piece.device
                parcel = send(piece.clone(), origin) if is_sent else Parcel(transfer(piece, origin))
                self._parcels[private.backward_pass_id(), source, target] = parcel

    def sum_gradients(self, source: int) -> Tensor | None:
        held, pieces = self._held[source], []
        for (index, target), span in self._pieces.items():
            if index == source and (parcel := self._parcels.pop((private.backward_pass_id(), source, target), None)):
                is_own = self._owns_gradients or self._locations[target] != self._origins[source]
                pieces.append((span, is_own and not torch.is_grad_enabled(), parcel.open()))
        if not pieces:
            return None
        if [held[0], *(span[1] for span, _, _ in pieces)] == [*(span[0] for span, _, _ in pieces), held[1]]:
            return pieces[0][2] if len(pieces) == 1 else torch.cat([piece for *_, piece in pieces], self._dim or 0)
        pieces.sort(key=lambda each: (each[0] == held, each[1]))
        span, is_own, total = pieces[-1]
        if span == held:
            total = total if is_own else total.clone(memory_format=torch.contiguous_format)
            pieces.pop()
        else:
            total = total.new_zeros(self._shaped(held[1] - held[0]))
        for span, _, piece in pieces:
            self._cut(total, held, span).add_(piece)
        return total

    def _cut(self, tensor: Tensor, own: Span, span: Span) -> Tensor:
        return tensor if span == own else tensor.narrow(self._dim or 0, span[0] - own[0], span[1] - span[0])

    def _shaped(self, length: int) -> list[int]:
        return [length if dim == self._dim else size for dim, size in enumerate(self._shape)]

    def _zeros(self, length: int, target: int) -> list[Tensor]:
        if length <= 0:
            return []
        return [torch.zeros(self._shaped(length), dtype=self._dtype, device=self._locations[target])]


class _Departure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shipment: _Shipment, source: int, _: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shipment, ctx.source = shipment, source
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        return None, None, ctx.shipment.sum_gradients(ctx.source)


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shipment: _Shipment, target: int, arrived: list[Tensor], *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shipment, ctx.target, ctx.tokens = shipment, target, len(tokens)
        return arrived[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.shipment.return_gradient(ctx.target, gradient)
        return (None,) * (3 + ctx.tokens)
