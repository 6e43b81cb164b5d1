"""The part of a report on groups of devices: each device's share, and the exchanges between them."""

from __future__ import annotations

from fxsplit.report.quantities import duration, size
from fxsplit.report.summary import Summary

SHARE_HEADERS = ("Device", "Share", "Busy")
EXCHANGE_HEADERS = ("Exchanges", "In a step", "Size", "What they carry")

_CARGO = {
    "weights": "what all devices read whole, and its gradients",
    "inputs": "each device's share of a whole tensor",
    "margins": "the neighbours' nearest slices",
    "gathers": "shares, to where they are read whole",
    "statistics": "a norm's means and variances",
    "sums": "each device's term of a sum",
    "others": "operands of ops that are not divided",
}


def shares(summary: Summary) -> list[tuple[str, str, str]]:
    return [(each.name, f"{each.share:.0%}", duration(each.busy_s)) for each in summary.devices if each.share]


def exchanges(summary: Summary) -> list[tuple[str, str, str, str]]:
    return [
        (each.kind, str(each.count), size(each.size_bytes), _CARGO.get(each.kind, "")) for each in summary.exchanges
    ]
