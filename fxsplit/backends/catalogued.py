"""Cards that are planned for, but are not here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cost_models.catalogue import Card, Catalogue, CatalogueError
from fxsplit.backends.local import InProcess
from fxsplit.devices import CPU, Device
from fxsplit.errors import FxsplitError
from fxsplit.measure.timing import Estimator, Timer


@dataclass(frozen=True)
class Catalogued(InProcess):
    card: Card

    def free_bytes(self) -> int:
        return self.card.memory_bytes

    def total_bytes(self) -> int:
        return self.card.memory_bytes

    def timer(self, device: Device, earlier: Sequence[Timer]) -> Timer:
        return Estimator(device)


def from_catalogue(text: str, catalogue: Catalogue, earlier: Sequence[Device]) -> list[Device]:
    """The cards that ``text`` names, such as ``"2x Titan Xp"``, numbered after the ``earlier`` devices."""
    try:
        cards = catalogue.cards(text)
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    first = sum(device.card == cards[0] for device in earlier)
    return [Device(f"{card.key}:{first + index}", CPU, Catalogued(card), card=card) for index, card in enumerate(cards)]
