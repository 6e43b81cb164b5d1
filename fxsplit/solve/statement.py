"""The placement problem, as plain numbers. Sites and devices are referred to by position."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from cost_models.actions import ScheduleKind
from cost_models.link import Link
from cost_models.memory import Memory

#: What the devices of a group divide among themselves.
Axis = Literal["samples", "rows", "tokens"]


@dataclass(frozen=True)
class DeviceSpec:
    """Somewhere to put stages. ``estimated`` devices come from the catalogue and were not measured."""

    name: str
    capacity_bytes: int
    estimated: bool = False


@dataclass(frozen=True)
class Cost:
    """What one site costs on one device.

    Attributes:
        forward_s: Device time for one micro-batch.
        backward_s: Likewise, including the sum into the weights' gradients.
        serial_s: Work on the whole batch, forward and backward, during which the pipeline is empty.
        host_s: The Python thread's time to issue one micro-batch, forward and backward.
        memory: What the site holds.
        recomputing: What it holds instead if its stage runs forward again in backward.
        put_off_s: The part of ``backward_s`` that computes the weights' gradients, which no other stage waits for.
        put_off_bytes: What must be kept until that part has run, for the whole batch.
        members: On a group: how long the site keeps each of its devices busy, and what each holds. The times above
            are then the group's, and the memory is its first device's.
        home: On a group: the position of the device that holds the site's weights.
    """

    forward_s: float
    backward_s: float = 0.0
    serial_s: float = 0.0
    host_s: float = 0.0
    memory: Memory = Memory()
    recomputing: Memory = Memory()
    put_off_s: float = 0.0
    put_off_bytes: int = 0
    members: tuple[Cost, ...] = ()
    home: int = 0


@dataclass(frozen=True)
class Traffic:
    """A group's exchanges of one kind in a step, gradients included. ``size_bytes`` pass between its devices."""

    kind: str
    count: int
    size_bytes: int


@dataclass(frozen=True)
class Group:
    """Devices that run a stage together, each on its share of an axis. To the solver, the first stands for them all.

    Attributes:
        axis: None if nothing is divided, so that each op runs where its weights are.
    """

    devices: tuple[int, ...]
    shares: tuple[float, ...]
    axis: Axis | None = None
    traffic: tuple[Traffic, ...] = ()


@dataclass(frozen=True)
class Streamable:
    """A site's weights that may stay on the host, and be loaded to its device for each use.

    Attributes:
        freed: What the device then no longer holds. Its ``activations`` are autocast's copies of the weights.
        host_bytes: What the host holds instead: the weights, their gradients and the optimizer's state.
        stored_bytes: The part of that which may stay in a checkpoint's files.
        gradient_bytes: What backward sends to the host.
        backward_loads: How often backward loads the weights, unless the stage recomputes.
    """

    freed: Memory
    host_bytes: int
    stored_bytes: int = 0
    gradient_bytes: int = 0
    backward_loads: int = 0

    @property
    def size_bytes(self) -> int:
        return self.freed.weights


@dataclass(frozen=True)
class Host:
    """Where streamed weights live.

    Attributes:
        links: To each device; None for one that cannot be streamed to.
        workers: The devices that use the host's own memory.
        load_s: The Python thread's time for one load.
    """

    capacity_bytes: int
    links: tuple[Link | None, ...]
    workers: tuple[int, ...] = ()
    load_s: float = 0.0


@dataclass(frozen=True)
class Decoding:
    """The tokens that follow a prompt. Each reads every weight once, and loads those that are streamed.

    Attributes:
        s_per_byte: How long each device takes to read. A search counts only what that is beyond the fastest one's.
    """

    steps: int
    s_per_byte: tuple[float, ...]


@dataclass(frozen=True)
class SiteCosts:
    """What a site costs. A site is the smallest thing that is placed: a leaf module's call and the ops after it.

    Attributes:
        name: The module's or parameter's path. Later calls of it end in ``@1``, ``@2``.
        costs: One for each device; None where the site may not run.
        flops: Forward and backward, for the whole batch.
        source: The user's line that makes the call, as ``file:line``.
    """

    name: str
    costs: tuple[Cost | None, ...]
    flops: int = 0
    source: str = ""
    streamable: Streamable | None = None


@dataclass(frozen=True)
class Value:
    """A tensor that passes between sites. It goes once to each other device that uses it.

    Attributes:
        producer: None for an input of the model, which starts on ``Problem.home``.
        consumers: Later sites.
        size_bytes: For the whole batch.
        split: Whether it travels one micro-batch at a time, or once while the pipeline is empty.
        differentiable: Whether a gradient of the same size comes back.
        returned: Whether the model returns it, to ``Problem.home``.
        label: Its dtype and shape, for reports.
    """

    producer: int | None
    consumers: tuple[int, ...]
    size_bytes: int
    split: bool = True
    differentiable: bool = True
    returned: bool = False
    label: str = ""


@dataclass(frozen=True)
class Problem:
    """One step of one model at one number of micro-batches.

    Attributes:
        sites: In the order that the model runs them, which is topological.
        links: ``links[a][b]`` leads from device a to device b.
        schedule: The kind of schedule that the step runs, which decides both its time and its memory.
        ties: Groups of sites that share a weight: one device, though not always one stage.
        home: Where inputs start and outputs end; None if that is not one of the devices, such as the host.
        task_s: The Python thread's time to start one stage on one micro-batch, in one direction.
        transfer_s: Its time to start one copy.
        in_order: Whether device k runs stage k and no other, as the ranks of a mesh do. Their ``"1f1b"`` is the
            textbook one, in which stage k of n keeps n - k micro-batches.
        host: Given if weights may be streamed.
        groups: A site's cost on a group is given at the group's first device, and is None at its others.
        decoding: Given if the step is a prompt, and the search is to weigh the answer's time too.
    """

    sites: tuple[SiteCosts, ...]
    values: tuple[Value, ...]
    devices: tuple[DeviceSpec, ...]
    links: tuple[tuple[Link, ...], ...]
    microbatches: int = 1
    schedule: ScheduleKind = "flush"
    ties: tuple[tuple[int, ...], ...] = ()
    home: int | None = None
    task_s: float = 0.0
    transfer_s: float = 0.0
    in_order: bool = False
    host: Host | None = None
    groups: tuple[Group, ...] = ()
    decoding: Decoding | None = None

    def group_of(self, device: int) -> Group:
        """The group that runs a stage which is placed on ``device``. Most have only that device."""
        return next((each for each in self.groups if each.devices[0] == device), None) or Group((device,), (1.0,))

    def home_of(self, site: int, device: int) -> int:
        """The device that holds a site's weights, if its stage is placed on ``device``."""
        cost = self.sites[site].costs[device]
        return self.group_of(device).devices[cost.home] if cost and cost.members else device

    @property
    def training(self) -> bool:
        return self.schedule != "inference"


@dataclass(frozen=True)
class Stage:
    """Sites that run together. A stage uses values only from itself and from earlier stages.

    Attributes:
        device: Where it runs. The first device of one of the problem's groups stands for that group.
        streamed: Those of its sites whose weights stay on the host.
        buffer_bytes: How much of them its device holds at once. A device's stages share one buffer.
    """

    device: int
    sites: tuple[int, ...]
    recompute: bool = False
    streamed: tuple[int, ...] = ()
    buffer_bytes: int = 0


@dataclass(frozen=True)
class Goal:
    """What to search for.

    Attributes:
        recompute: ``"auto"`` recomputes only in stages that would not fit otherwise.
        stages: Cuts made by hand. They are kept, even between sites that share a weight.
        offload: Whether to choose weights to stream. Otherwise only those that ``stages`` name are.
        advises: Whether a refusal names options that would help, which takes a search for each.
        can_recompute: Whether recomputing is among those.
    """

    objective: Literal["time", "memory"] = "time"
    recompute: bool | Literal["auto"] = "auto"
    stages: tuple[Stage, ...] | None = None
    time_limit_s: float = 20.0
    offload: bool = False
    advises: bool = True
    can_recompute: bool = True

    @property
    def modes(self) -> tuple[bool, ...]:
        """The values that a stage's ``recompute`` may have."""
        return (False, True) if self.recompute == "auto" else (self.recompute is True,)


@dataclass(frozen=True)
class Solution:
    """The chosen problem and its stages.

    Attributes:
        gap: How far the objective may be from its optimum at these numbers of micro-batches and stages.
        timed_out: Whether the time limit ended the search.
        alone_s: Each device's step time for the whole model, unsplit; None where it would not fit.
    """

    problem: Problem
    stages: tuple[Stage, ...]
    gap: float = 0.0
    timed_out: bool = False
    alone_s: tuple[float | None, ...] = ()

    @cached_property
    def used_devices(self) -> frozenset[int]:
        return frozenset(device for stage in self.stages for device in self.problem.group_of(stage.device).devices)
