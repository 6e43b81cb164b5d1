"""Cards that are planned for, but are not here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from cost_models.catalogue import Card, Catalogue, CatalogueError
from fxsplit.devices import CPU, Backend, Device
from fxsplit.errors import FxsplitError
from fxsplit.lower.partition import Place
from fxsplit.measure.timing import Estimator, Timer
from fxsplit.runtime.stage_graph import StageFunction, StageGraph


@dataclass(frozen=True)
class Catalogued(Backend):
    card: Card

    def free_bytes(self) -> int:
        return self.card.memory_bytes

    def total_bytes(self) -> int:
        return self.card.memory_bytes

    def timer(self, device: Device, earlier: Sequence[Timer]) -> Timer:
        return Estimator(device)

    def runner(self, stage: StageGraph, places: Mapping[Node, Place]) -> StageFunction:
        raise FxsplitError(f"{self.card.key} is a card from the catalogue, so it can only be planned for.")


def from_catalogue(text: str, catalogue: Catalogue, earlier: Sequence[Device]) -> list[Device]:
    """The cards that ``text`` names, such as ``"2x Titan Xp"``, numbered after the ``earlier`` devices."""
    try:
        cards = catalogue.cards(text)
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    first = sum(device.card == cards[0] for device in earlier)
    return [Device(f"{card.key}:{first + index}", CPU, Catalogued(card), card=card) for index, card in enumerate(cards)]
