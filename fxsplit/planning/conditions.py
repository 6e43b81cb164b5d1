"""What planning needs to know about a call and the devices, besides the program and the options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cost_models.link import Link
from fxsplit import solve
from fxsplit.measure.formulation import Cluster
from fxsplit.measure.links import probe_links
from fxsplit.measure.timing import Timer
from fxsplit.options import Options

#: Calibrations of equal devices' memory can differ by this factor.
_UNEQUAL = 1.15


@dataclass(frozen=True)
class Conditions:
    """What the caller of the planning passes fills in.

    Attributes:
        capacities: Returns the bytes that the plan may use on each device. It is called after the links have been
            probed, when the devices' libraries have taken their workspace.
        host_capacity: Returns the bytes that streamed weights may use on the host.
        home: Where the inputs are.
        interleaves: Whether a micro-batch's backward may run before the next one's forward, as in ``train_step``.
        cache_growth: How many times longer than now a generated sequence may get.
        further_tokens: How many are expected after the call's own, if it is a step of ``generate``.
        copies: How many copies of the model keep their weights beside its own.
        leanest: Whether to give up speed for the least memory, because a call has run out of it.
        advises: Whether a refusal names options that would help.
    """

    capacities: Callable[[], Sequence[int]]
    host_capacity: Callable[[], int]
    home: torch.device | None = None
    interleaves: bool = False
    cache_growth: float = 1.0
    further_tokens: int = 0
    copies: int = 0
    leanest: bool = False
    advises: bool = True

    def cluster(self, options: Options, links: tuple[tuple[Link, ...], ...] | None = None) -> Cluster:
        """The devices as the solver sees them. Their ``links`` are probed unless they are given."""
        links = links or probe_links(options.devices, options.catalogue, options.link)
        pairs = zip(options.devices, self.capacities(), strict=True)
        devices = tuple(solve.DeviceSpec(device.name, capacity, device.card is not None) for device, capacity in pairs)
        return Cluster(devices, links, home_index(options, self.home))

    def decoding(self, timers: Sequence[Timer]) -> solve.Decoding | None:
        """A prompt is fastest on all devices at once, but each token after it on the fastest one."""
        speeds = [timer.read_s_per_byte for timer in timers]
        extra = tuple(speed - min(speeds) if speed > _UNEQUAL * min(speeds) else 0.0 for speed in speeds)
        return solve.Decoding(self.further_tokens, extra) if self.further_tokens else None


def home_index(options: Options, home: torch.device | None) -> int | None:
    """Which of the devices has the inputs, if any."""
    # Inputs that are only described, on the meta device, would be on the first device.
    if options.devices[0].card is not None or home == torch.device("meta"):
        return 0
    return next((index for index, each in enumerate(options.devices) if each.location == home), None)
