"""Cards and links by name, with their published figures, for planning on hardware that is not here."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from cost_models.compute import Kernel, Roofline
from cost_models.link import Link

MAX_CARDS = 64
MAX_FILE_BYTES = 1 << 20

#: Assumed, not measured: the share of a published bandwidth that copies reach, and the least time of a kernel.
BANDWIDTH_EFFICIENCY = 0.8
LAUNCH_S = 4e-6

Positive = Annotated[float, Field(ge=1e-6, le=1e9, strict=True)]
NonNegative = Annotated[float, Field(ge=0, le=1e9, strict=True)]


class CatalogueError(ValueError):
    """An unknown name, or a catalogue file that cannot be used."""


@dataclass(frozen=True)
class Card:
    """A kind of device. ``efficiency`` is the assumed share of its peak arithmetic that large kernels reach."""

    memory_gib: Positive
    memory_gb_per_s: Positive
    float32_tflops: Positive
    float64_tflops: Positive | None = None
    float16_tflops: Positive | None = None
    bfloat16_tflops: Positive | None = None
    reserved_gib: NonNegative = 0
    efficiency: Annotated[Positive, Field(le=1)] = 0.7
    pcie: str = "pcie4"
    nvlink: str | None = None
    aliases: tuple[str, ...] = ()
    source: str = ""
    key: str = ""

    @property
    def memory_bytes(self) -> int:
        return int((self.memory_gib - self.reserved_gib) * 2**30)

    def is_called(self, name: str) -> bool:
        return _spelling(name) in map(_spelling, (self.key, *self.aliases, f"{self.key} {self.memory_gib:g}GB"))

    def roofline(self, dtype: str) -> Roofline:
        """A dtype with no rate of its own runs at float32's, and float64 at a 32nd of it."""
        own_tflops = {
            "float64": self.float64_tflops or self.float32_tflops / 32,
            "float16": self.float16_tflops,
            "bfloat16": self.bfloat16_tflops,
        }
        tflops = own_tflops.get(dtype) or self.float32_tflops
        return Roofline(tflops * 1e12 * self.efficiency, self.memory_gb_per_s * 1e9 * BANDWIDTH_EFFICIENCY, LAUNCH_S)

    def time_s(self, kernels: Iterable[Kernel]) -> float:
        return sum(self.roofline(kernel.dtype).time_s([kernel]) for kernel in kernels)


@dataclass(frozen=True)
class Interconnect:
    """A kind of link, with its published rate in one direction."""

    gb_per_s: Positive
    latency_us: NonNegative = 15
    aliases: tuple[str, ...] = ()
    source: str = ""
    key: str = ""

    @property
    def link(self) -> Link:
        return Link(self.latency_us * 1e-6, self.gb_per_s * 1e9 * BANDWIDTH_EFFICIENCY)


Entry = TypeVar("Entry", Card, Interconnect)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class _File:
    cards: dict[str, Card] = field(default_factory=dict)
    links: dict[str, Interconnect] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalogue:
    """Every known card and link, under each spelling of its name."""

    card_by_name: Mapping[str, Card]
    link_by_name: Mapping[str, Interconnect]

    @classmethod
    def load(cls, extra: str | os.PathLike[str] | None = None) -> Catalogue:
        """The built-in entries, and those of the TOML file ``extra``, which replace any of the same name."""
        cards: dict[str, Card] = {}
        links: dict[str, Interconnect] = {}
        for path in [Path(__file__).with_suffix(".toml"), *([Path(extra).expanduser()] if extra else [])]:
            try:
                file = _read(path)
                cards, links = _extended(cards, file.cards), _extended(links, file.links)
                _check(file.cards, links)
            except CatalogueError as error:
                raise CatalogueError(f"The catalogue {path} cannot be used. {error}") from None
        sized = {f"{name}{card.memory_gib:g}gb": card for name, card in cards.items()}
        return cls(sized | cards, links)

    def cards(self, text: str) -> tuple[Card, ...]:
        """The cards that one item names, such as ``"2x Titan Xp"``, ``"T4 x2"`` or ``"rtx4090:1"``."""
        name, count = re.sub(r":\s*\d+$", "", text.strip()), 1
        readings = [(match["name"], int(match["count"])) for each in _COUNTED if (match := each.fullmatch(name))]
        known = [each for each in ((name, count), *readings) if _spelling(each[0]) in self.card_by_name]
        name, count = [*known, *readings, (name, count)][0]
        card = _find("device", name, self.card_by_name)
        if not 1 <= count <= MAX_CARDS:
            raise CatalogueError(f"{text.strip()!r} asks for {count} cards; give from 1 to {MAX_CARDS}.")
        return (card,) * count

    def link(self, name: str | None, a: Card, b: Card) -> Link:
        """The link called ``name``. Plain ``"pcie"`` (the default) or ``"nvlink"`` is the slower card's generation."""
        family = _spelling(name or "pcie")
        if family == "pcie":
            names = [a.pcie, b.pcie]
        elif family == "nvlink":
            names = [_nvlink_of(a), _nvlink_of(b)]
        else:
            names = [name or family]
        return min((_find("link", each, self.link_by_name).link for each in names), key=lambda link: link.bytes_per_s)


_COUNTED = [
    re.compile(r"(?P<count>\d{1,9})\s*[x\N{MULTIPLICATION SIGN}*]\s*(?P<name>.+)", re.IGNORECASE),
    re.compile(r"(?P<name>.+)[x\N{MULTIPLICATION SIGN}*]\s*(?P<count>\d{1,2})", re.IGNORECASE),
]


def _spelling(name: str) -> str:
    """What all ways of writing one name have in common: ``NVIDIA GeForce RTX 4090`` is ``4090``."""
    compact = re.sub(r"(?<=\d)gi?b?$", "gb", re.sub(r"[\s_()-]+", "", name.casefold()))
    return re.sub(r"^(nvidia|geforce|tesla|rtx|gtx)+(?=.)", "", compact)


def _find(kind: str, name: str, entries: Mapping[str, Entry]) -> Entry:
    spelling = _spelling(name)
    if spelling in entries:
        return entries[spelling]
    close = [known for known in entries if len(spelling) > 2 and known.startswith(spelling)]
    close = close or difflib.get_close_matches(spelling[:100], entries, n=5)
    if suggestions := list(dict.fromkeys(entries[known].key for known in close)):
        advice = f"Did you mean {' or '.join(suggestions)}?"
    else:
        advice = f"It has {', '.join(dict.fromkeys(entry.key for entry in entries.values()))}."
    raise CatalogueError(
        f"The catalogue has no {kind} called {name.strip()!r}. {advice} Describe others in a TOML file, as catalogue=."
    )


def _nvlink_of(card: Card) -> str:
    if card.nvlink is None:
        raise CatalogueError(f"{card.key} has no NVLink. Leave the link out, to use PCIe.")
    return card.nvlink


def _read(path: Path) -> _File:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CatalogueError(f"It is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return TypeAdapter(_File).validate_python(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise CatalogueError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise CatalogueError("It is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CatalogueError(f"It is not valid TOML: {error}.") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:5])
        raise CatalogueError(" ".join(faults).replace("keyword argument", "field")) from None


def _extended(known: Mapping[str, Entry], added: Mapping[str, Entry]) -> dict[str, Entry]:
    """``known`` with ``added`` under each of their spellings. An entry that is replaced hands on its aliases."""
    spelled: dict[str, Entry] = {}
    for name, figures in added.items():
        entry: Entry = replace(figures, key="".join(name.lower().split()))
        if not re.fullmatch(r"\w[\w.+-]*", entry.key):
            raise CatalogueError(f"The name {name!r} may hold only letters, digits, spaces, dots and hyphens.")
        for spelling in {_spelling(each) for each in (name, *entry.aliases)}:
            if spelled.setdefault(spelling, entry) is not entry:
                raise CatalogueError(f"{spelled[spelling].key} and {entry.key} both go by the name {spelling!r}.")
    return {spelling: spelled.get(_spelling(entry.key), entry) for spelling, entry in known.items()} | spelled


def _check(cards: Mapping[str, Card], links: Mapping[str, Interconnect]) -> None:
    for name, card in cards.items():
        if card.memory_bytes <= 0:
            raise CatalogueError(f"The reserved_gib of {name} leaves none of its memory_gib.")
        for link in (card.pcie, card.nvlink or card.pcie):
            _find("link", link, links)
