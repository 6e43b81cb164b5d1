"""Figures as people read them: three digits and a unit."""

from __future__ import annotations


def duration(time_s: float) -> str:
    return _scaled(time_s * 1e6, 1000, ("us", "ms", "s"))


def size(size_bytes: float) -> str:
    return _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def work(flops: float) -> str:
    return _scaled(flops, 1000, ("", "k", "M", "G", "T", "P", "E"))


def rate(per_s: float) -> str:
    rounded = float(f"{per_s:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def _scaled(number: float, base: int, units: tuple[str, ...]) -> str:
    if not number:
        return "0"
    while number >= 999.5 and len(units) > 1:
        number, units = number / base, units[1:]
    return f"{number:.{0 if number >= 99.95 or units[0] == 'B' else 1 if number >= 9.995 else 2}f} {units[0]}".strip()
