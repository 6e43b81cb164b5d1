"""The process's one record of memory: which model holds what on each device, and which will need what.

Each compiled model has an *account*, and each thread that is in a call of it has a *ticket*. What the devices report as
free does not show what these are still going to allocate: a generator's optimizer state does not exist yet when its
critic is planned, and another thread's call may have only just begun.
"""

from __future__ import annotations

import dataclasses
import gc
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from cost_models.memory import Memory
from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import Guard
from fxsplit.devices import Device
from fxsplit.integrations import Lengths
from fxsplit.options import Options, Settings, parse_options
from fxsplit.plans import Plan
from fxsplit.replay.recording import Recording
from fxsplit.residency.capacity import Bytes, free_on_accelerators
from fxsplit.residency.demand import Budget, Demand
from fxsplit.residency.moving import held_memory
from fxsplit.residency.pending import PendingBackward
from fxsplit.runtime.streaming.loader import Streamed
from fxsplit.weights.origins import FileOrigin


@dataclass(eq=False)
class Account:
    """One compiled model: where its weights are, and what its calls are known to need."""

    model: nn.Module
    settings: Settings
    #: Is called after each placement of the weights.
    on_placed: Callable[[], None]
    plan: Plan | None = None
    #: The weights that may stay in their files.
    origins: Mapping[torch.Tensor, FileOrigin] = field(default_factory=dict)

    #: Holds while the model has the layers and parameters that were placed. None if they have not been.
    members: Guard | None = None
    #: The name of each tensor's device, by the tensor's id. CPU workers differ only in that.
    homes: dict[int, str] = field(default_factory=dict)
    streamed: Streamed = field(default_factory=Streamed)
    pending: PendingBackward = field(default_factory=PendingBackward)
    #: Whether the weights have moved since the model's copies and peers last caught up.
    has_moved: bool = False
    #: The recorded decoding steps that no call is using, oldest first. They give way to any plan.
    recordings: list[Recording] = field(default_factory=list)
    has_replay_failed: bool = False

    #: The calls that are known to fit in this placement, oldest first.
    budgets: list[Budget] = field(default_factory=list)
    #: The plans that were made for this placement, each with the call that it was made for.
    tuned: list[tuple[Demand, Plan]] = field(default_factory=list)
    #: A better plan, made while the weights could not move, with the budget of the call that it was made for.
    upcoming: Budget | None = None
    #: At most how much time calls that no plan suits have lost since the latest one was made.
    forgone_s: float = 0.0
    #: Whether the plan was made from a call of only a part of the model.
    is_tentative: bool = False
    #: Whether a call has been costed from the ops that really ran, because its trace stopped early.
    has_observed: bool = False
    has_moved_for_short_prompt: bool = False
    #: How much work short prompts have done without a trace.
    untraced_tokens: int = 0

    #: The latest call that ran out of memory, until there is a plan for it, and how many have done so.
    failed: Demand | None = None
    failures: int = 0
    #: With more than this free on a device, a plan made now might be faster than the present one.
    review_above: Bytes = field(default_factory=dict)
    #: The plan that served until memory became short. A review tries it first.
    displaced: Plan | None = None
    reviews: int = 0
    calls_since_plan: int = 0

    #: Set for a ``deepcopy``, whose weights stay beside its original's until it is trained itself.
    original: weakref.ref[Account] | None = None
    #: The other models of its diffusers pipeline. They take turns on the devices, and share one ``max_memory``.
    peers: weakref.WeakSet[Account] = field(default_factory=weakref.WeakSet)
    #: Set for the pipeline's denoiser until its first plan, for which the peers give way if that makes it faster.
    has_precedence: bool = False
    times_peers_gave_way: int = 0

    @cached_property
    def options(self) -> Options:
        """They are read at first use, so that a decorated class works where its devices are missing."""
        return dataclasses.replace(parse_options(self.model, self.settings), origins=self.origins)

    def forget_calls(self) -> None:
        self.budgets, self.tuned = [], []


@dataclass(eq=False)
class Ticket:
    """One thread's outermost call of one model. The calls inside it, such as the steps of ``generate``, share it."""

    account: Account
    thread: int = field(default_factory=threading.get_ident)
    done: threading.Event = field(default_factory=threading.Event)
    #: Whether it relies on where the weights are. It does not before it is admitted, or while it waits.
    is_running: bool = False
    #: Whether later calls of the model wait until it ends.
    goes_alone: bool = False
    demand: Demand | None = None
    budget: Budget | None = None
    #: Whether it has just run out of memory, and is about to be tried again.
    has_failed: bool = False
    #: In ``generate``: the module whose calls are its steps, and the lengths that are still ahead.
    generates_with: nn.Module | None = None
    lengths: Lengths | None = None


class Claims(NamedTuple):
    """What other models have planned to allocate, and have not allocated yet."""

    #: Their gradients and optimizer state.
    lasting: Counter[torch.device]
    #: What their calls need while they run.
    working: Counter[torch.device]
    #: The names of the models that have ``lasting`` claims.
    models: list[str]


class Ledger:
    """The accounts and tickets of the process.

    Attributes:
        lock: Held while a call is prepared, so that each plan sees the others. Calls run without it.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._accounts: weakref.WeakValueDictionary[int, Account] = weakref.WeakValueDictionary()
        self._tickets: dict[tuple[Account, int], Ticket] = {}

    # ---- models ----------------------------------------------------------------------------------

    def open(self, account: Account) -> None:
        self._accounts[id(account.model)] = account

    def close(self, account: Account) -> None:
        """Its model has been restored, or compiled again."""
        if self._is_open(account):
            del self._accounts[id(account.model)]

    def copies_of(self, model: nn.Module) -> list[Account]:
        """The copies whose weights stay beside those of ``model``."""
        return [each for each in self._all() if (original := self.original_of(each)) and original.model is model]

    def original_of(self, account: Account) -> Account | None:
        original = account.original() if account.original else None
        return original if original and self._is_open(original) else None

    def peers_of(self, model: nn.Module) -> list[Account]:
        account = self._accounts.get(id(model))
        return list(filter(self._is_open, account.peers)) if account else []

    def has_others(self, model: nn.Module) -> bool:
        return bool(self._besides(model))

    def claims(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> Claims:
        """Those of all models that are no part of ``model``."""
        lasting, working, names = Counter[torch.device](), Counter[torch.device](), []
        take_turns = bool(self.peers_of(model))
        for other in self._besides(model):
            held, to_come, call = held_memory(other.model, optimizers), Counter[torch.device](), Counter[torch.device]()
            for at, memory in self._planned(other).items():
                missing = memory - held[at]
                to_come[at] = missing.gradients + missing.optimizer
                call[at] = working_bytes(memory) - bool(other.pending) * memory.activations
            lasting, working = lasting + to_come, working | call if take_turns else working + call
            names += [type(other.model).__name__] if +to_come else []
        return Claims(lasting, working, names)

    def in_flight(self) -> Counter[torch.device]:
        """What is allocated only for the moment: by other threads' calls, and for backward passes that are pending."""
        held = working_of([each for each in self._running() if each.thread != threading.get_ident()])
        for account in filter(lambda each: each.pending, self._all()):
            held.update({at: memory.activations for at, memory in self._planned(account).items()})
        return held

    def drop_recordings(self) -> bool:
        """Free the memory of all models' idle recordings. Returns whether there were any."""
        holders = [account for account in self._all() if account.recordings]
        for account in holders:
            account.recordings.clear()
        return bool(holders)

    def collect_garbage(self, model: nn.Module, devices: Sequence[Device]) -> None:
        """A compiled model refers to itself, so one that was dropped keeps its memory and claims until it is collected.

        Collecting takes a while, so it is done only if what others hold or claim could matter to the model's plan.
        """
        self.drop_recordings()
        present = [device for device in devices if device.card is None]
        allocated = Counter({at: torch.accelerator.memory_allocated(at) for at in free_on_accelerators(present)})
        others = (allocated - weights_bytes([model])) | weights_bytes([each.model for each in self._besides(model)])
        others += self.claims(model, ()).working
        if self.copies_of(model) or any(
            100 * others[at.location] > at.free_bytes() for at in present if at.location in others
        ):
            gc.collect()

    # ---- calls -----------------------------------------------------------------------------------

    def ticket_of(self, account: Account) -> Ticket | None:
        """This thread's, if it is in a call of that model."""
        return self._tickets.get((account, threading.get_ident()))

    def enter(self, ticket: Ticket) -> None:
        """Record a call, and wait for the earlier calls of its model that go alone."""
        if self._tickets.get((ticket.account, ticket.thread)) is not ticket:
            self._tickets[ticket.account, ticket.thread] = ticket
            tickets = list(self._tickets.values())
            for earlier in tickets[: tickets.index(ticket)]:
                if earlier.goes_alone and earlier.account is ticket.account and self._may_wait(ticket):
                    earlier.done.wait()

    def wait_for_rivals(self, ticket: Ticket) -> None:
        """Later calls of the model queue behind this one, so that its turn comes."""
        ticket.goes_alone = True
        for rival in self.rivals(ticket):
            rival.done.wait()

    def leave(self, ticket: Ticket) -> None:
        self._tickets.pop((ticket.account, ticket.thread), None)
        ticket.done.set()

    def rivals(self, ticket: Ticket) -> list[Ticket]:
        """The other threads' calls on the same devices, if ``ticket`` may wait for them."""
        others = [each for each in self._running() if each.thread != ticket.thread]
        if not others or not self._may_wait(ticket):
            return []
        own = {device.location for device in ticket.account.options.devices}
        return [each for each in others if any(device.location in own for device in each.account.options.devices)]

    def has_other_threads(self) -> bool:
        return any(each.thread != threading.get_ident() for each in self._running())

    def is_idle(self, account: Account, but: Ticket | None = None) -> bool:
        """Whether no call and no backward pass relies on where the model's weights are."""
        return not account.pending and all(each is but or each.account is not account for each in self._running())

    def can_move(self, ticket: Ticket) -> bool:
        """Whether a new plan for this call may put the weights elsewhere."""
        account, original = ticket.account, self.original_of(ticket.account)
        return account.options.plan is None and not (original and original.plan) and self.is_idle(account, ticket)

    def _may_wait(self, ticket: Ticket) -> bool:
        """A thread that others may be waiting for must not wait itself. Autograd's threads work for all callers."""
        is_inside = any(each.thread == ticket.thread and each is not ticket for each in self._running())
        return not (is_inside or ticket.budget or private.is_in_backward())

    def _running(self) -> list[Ticket]:
        return [each for each in list(self._tickets.values()) if each.is_running]

    def _all(self) -> list[Account]:
        return [account for weak in self._accounts.valuerefs() if (account := weak())]

    def _besides(self, model: nn.Module) -> list[Account]:
        own = set(model.modules())
        return [each for each in self._all() if each.members and each.model not in own]

    def _is_open(self, account: Account) -> bool:
        return self._accounts.get(id(account.model)) is account

    def _planned(self, account: Account) -> Mapping[torch.device, Memory]:
        plan = account.plan
        # A copy has its original's plan, but neither gradients nor an optimizer.
        if plan is None or (account.original and plan.solution.problem.training):
            return {}
        return by_location(account.options.devices, plan.evaluation.memory)


LEDGER = Ledger()


def by_location(devices: Sequence[Device], memory: Sequence[Memory]) -> dict[torch.device, Memory]:
    total = defaultdict[torch.device, Memory](Memory)
    for device, part in zip(devices, memory, strict=True):
        total[device.location] += part
    return dict(total)


def working_bytes(memory: Memory) -> int:
    """The part of a peak that is there only during a call or an optimizer's step."""
    return memory.peak_bytes - memory.weights - memory.gradients - memory.optimizer


def working_of(tickets: Sequence[Ticket]) -> Counter[torch.device]:
    """The most that these calls allocate while they run."""
    return sum((Counter(each.budget.working) for each in tickets if each.budget), Counter())


def weights_bytes(models: Sequence[nn.Module]) -> Counter[torch.device]:
    held = Counter[torch.device]()
    for model in models:
        held.update({device: memory.weights for device, memory in held_memory(model, ()).items()})
    return held
