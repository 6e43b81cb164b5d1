"""Decides which steps of one ``generate`` are recorded and replayed, and what memory they may take for that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import infos
from fxsplit.errors import warn
from fxsplit.frontend.cache_results import write_back
from fxsplit.frontend.dispatch import GraphCall
from fxsplit.frontend.executable import Executable
from fxsplit.interrupts import signals_deferred, with_lock
from fxsplit.progress import phase
from fxsplit.replay.decoding_step import DecodingStep
from fxsplit.replay.device_graphs import RECORDS_BESIDE_THREADS
from fxsplit.replay.padding import NotReplayableError
from fxsplit.replay.recording import Recording
from fxsplit.residency.admission import Admission
from fxsplit.residency.capacity import free_on_accelerators
from fxsplit.residency.ledger import LEDGER, Ticket
from fxsplit.residency.request import Request
from fxsplit.trees import tensors_in

T = TypeVar("T")
#: What runs a call, and by which plan.
Prepared = tuple[GraphCall | Fallback, Admission]

#: A recording costs a few plain steps. It is made only for an answer that may be this long, and after the first few,
#: only once this many more steps have been replayed.
_WORTH_STEPS, _FIRST_RECORDINGS = 12, 3
#: The share of a device's free memory that a recording may take, and that those which are not in use may keep.
_ACTIVE_SHARE, _IDLE_SHARE = 0.75, 1 / 16
_MOST_IDLE = 4
#: With more tokens than this, a step without a cache keeps the devices busy anyway, and padding would slow it down.
_FEW_TOKENS = 256


class Replayer:
    """Once a step has been replayed, the next is launched at once, and its guards are checked while the devices run.

    If they fail, the replay's results are dropped. It has written only to buffers, beyond what the cache shows.
    """

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._account = ticket, ticket.account
        self._recording: Recording | None = None
        #: The results of the present call, if it has been replayed.
        self._leaves: Sequence[Any] | None = None
        self._previous: Executable | None = None
        self._members = self._account.members
        self._steps = self._replayed = self._recorded = 0
        self._has_given_up = False

    def run_ahead(self, arguments: Any) -> None:
        """Launch a call's step before its cache has even been looked at, which would keep the devices waiting."""
        if (recording := self._recording) and not private.transforms_active():
            self._tried(functools.partial(recording.run_ahead, tensors_in(arguments)))

    def prepare(self, request: Request, prepare: Callable[[Request], Prepared]) -> Prepared:
        """Return what ``prepare`` does for ``request``, which is meanwhile replayed if it looks like the last one."""
        recording, inputs, self._leaves = self._recording, request.inputs, None
        if recording and not private.transforms_active() and recording.can_run(inputs):
            if (leaves := self._tried(functools.partial(recording.run, inputs))) is not None:
                route, admission = prepare(dataclasses.replace(request, inputs=recording.stand_ins(inputs)))
                if (
                    isinstance(route, GraphCall)
                    and self._step(route) is recording.step
                    and recording.has_same_weights()
                ):
                    self._leaves = leaves
                    return dataclasses.replace(route, request=request), admission
            del leaves
        del recording
        self.put_away()
        return prepare(request)

    def runner(self, route: GraphCall) -> Callable[[], Any] | None:
        """What makes the call, if it is a replay."""
        self._steps += 1
        inputs, leaves, self._leaves = route.request.inputs, self._leaves, None
        if leaves is None and (step := self._step(route)):
            leaves = self._reuse(step, inputs)
            if leaves is None and self._is_worth_recording(route):
                leaves = with_lock(LEDGER.lock, functools.partial(self._record, step, route))
        self._previous, self._members = route.executable, self._account.members
        if leaves is None:
            return None
        self._replayed += 1
        return functools.partial(_finish, route, leaves)

    def put_away(self) -> None:
        """Give the cache its own memory back, and keep the recording for later calls if it is small."""
        recording, self._recording = self._recording, None
        if recording is None:
            return
        if self._may_keep(recording) and recording.reclaim():
            self._account.recordings.append(recording)
        else:
            recording.discard()

    def _step(self, route: GraphCall) -> DecodingStep | None:
        """None if the call is not to be replayed."""
        executable, built, inputs = route.executable, route.entry.built, route.request.inputs
        is_off = self._has_given_up or self._account.has_replay_failed or self._account.streamed.devices
        is_small = inputs.is_decoding or inputs.most_elements <= _FEW_TOKENS
        if is_off or not is_small or executable.program.training:
            return None
        if (DecodingStep, executable) not in built and self._is_worth_recording(route):
            built[DecodingStep, executable] = self._tried(
                lambda: DecodingStep(executable.program, executable.target, route.entry.fits)
            )
        return built.get((DecodingStep, executable))

    def _reuse(self, step: DecodingStep, inputs: Inputs) -> Sequence[Any] | None:
        for recording in list(self._account.recordings):
            if recording.step is step and recording.can_run(inputs):
                # Another thread may have taken it.
                with contextlib.suppress(ValueError):
                    self._account.recordings.remove(recording)
                    self._recording = recording if recording.has_same_weights() else None
            if self._recording:
                return self._tried(functools.partial(recording.run, inputs))
        return None

    def _is_worth_recording(self, route: GraphCall) -> bool:
        """A graph that has served two steps in a row is likely to serve the next."""
        lengths = self._ticket.lengths
        is_long = lengths is not None and lengths.most > 4 and self._steps + lengths.most > _WORTH_STEPS
        is_due = self._recorded < _FIRST_RECORDINGS + self._replayed // _WORTH_STEPS
        return route.executable is self._previous and is_long and is_due and not self._has_given_up

    def _record(self, step: DecodingStep, route: GraphCall) -> Sequence[Any] | None:
        """Record the step, and return its first replay's results if they are those of a plain run."""
        inputs, lengths = route.request.inputs, self._ticket.lengths
        if lengths is None or (LEDGER.has_other_threads() and not RECORDS_BESIDE_THREADS):
            return None
        capacity = step.capacity(route.batch.sizes, lengths.most)
        buffers = step.buffer_bytes(capacity, inputs.tensors)
        # The cache may be copied at any step, as for beams, so it needs room beside the buffers.
        room = {device: size_bytes - buffers[device] for device, size_bytes in self._room(inputs).items()}
        self._recorded += 1

        def record() -> Sequence[Any] | None:
            # A capture cannot use the memory that the allocator has cached.
            torch.accelerator.empty_cache()
            before = {device: torch.accelerator.memory_reserved(device) for device in step.accelerators}
            self._recording = recording = Recording(step, inputs, capacity)
            leaves = recording.run(inputs)
            recording.size_bytes.update({at: torch.accelerator.memory_reserved(at) - before[at] for at in before})
            if any(recording.size_bytes[device] > room[device] for device in room):
                return None
            _compare(step, leaves or (), expected)
            return leaves

        if any(buffers[device] > room[device] for device in room):
            self._has_given_up = True
            return None
        with phase(f"recording a decoding step of {type(self._account.model).__name__}"):
            expected = _plain_results(route)
            with signals_deferred():
                return self._tried(record)

    def _tried(self, action: Callable[[], T | None]) -> T | None:
        """The result of ``action``. Without one, the rest of the answer takes the plain path."""
        result, problem = None, None
        try:
            with private.without_autocast():
                result = action()
        except NotReplayableError:
            return None
        except torch.OutOfMemoryError:
            LEDGER.drop_recordings()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        if result is None:
            recording, self._recording, self._has_given_up = self._recording, None, True
            if recording:
                recording.discard()
        if problem and not self._account.has_replay_failed:
            self._account.has_replay_failed = True
            self._account.recordings.clear()
            warn(
                f"fxsplit could not replay {type(self._account.model).__name__}'s decoding steps as CUDA graphs, and "
                f"goes on without them, which is slower. Pass replay=False not to try. {problem}"
            )
        return result

    def _room(self, inputs: Inputs) -> dict[torch.device, float]:
        """What the cache and a recording may take together."""
        options, budget, in_flight = self._account.options, self._ticket.budget, LEDGER.in_flight()
        room = {at: _ACTIVE_SHARE * free - in_flight[at] for at, free in free_on_accelerators(options.devices).items()}
        for tensor in inputs.cached_tensors:
            if tensor.device in room:
                room[tensor.device] += tensor.nbytes
        for device in options.devices:
            if device.name in options.max_memory and device.location in room:
                room[device.location] = min(
                    room[device.location], budget.cache_room.get(device.location, 0) if budget else 0
                )
        return room

    def _may_keep(self, recording: Recording) -> bool:
        """Make room for it among the idle ones. There is none under ``max_memory``, which a prompt may fill."""
        account, idle = self._account, self._account.recordings
        free = free_on_accelerators(account.options.devices)
        if account.options.max_memory or account.members is not self._members or not recording.has_same_weights():
            return False

        def fit(recordings: Sequence[Recording]) -> bool:
            return all(sum(each.size_bytes[at] for each in recordings) <= _IDLE_SHARE * free[at] for at in free)

        while idle and fit([recording]) and (len(idle) >= _MOST_IDLE or not fit([*idle, recording])):
            del idle[:1]
        return fit([recording])


def _finish(route: GraphCall, leaves: Sequence[Any]) -> Any:
    inputs = route.request.inputs
    if route.entry.effects is not None:
        route.entry.effects(*inputs.tensors)
    program = route.executable.program
    return program.results.build(write_back(leaves, [inputs.tensors[at] for at in program.written]), inputs.caches)


def _plain_results(route: GraphCall) -> Sequence[Any]:
    """What the call would return, but for its cache, which stays as it is."""
    inputs, program = route.request.inputs, route.executable.program
    tensors = [each.clone() if at in program.written else each for at, each in enumerate(inputs.tensors)]
    leaves = route.executable.run(route.batch, dataclasses.replace(inputs, tensors=tensors), None)
    return leaves[: program.results.own_leaves]


def _compare(step: DecodingStep, replayed: Sequence[Any], plain: Sequence[Any]) -> None:
    """Raise unless they differ only by rounding, which padding changes and which grows from layer to layer."""
    dtypes = {each.dtype for node in step.places for each in infos(node) if each.dtype.is_floating_point}
    tolerance = max([0.01, *(2 * torch.finfo(each).eps ** 0.5 for each in dtypes if each.itemsize > 1)])
    for got, expected in zip(replayed, plain, strict=False):
        if isinstance(expected, torch.Tensor) and expected.is_floating_point():
            got, expected = (each.float().nan_to_num(0, 0, 0) for each in (got, expected))
            if got.shape != expected.shape or not (got - expected).norm() <= tolerance * expected.norm():
                raise RuntimeError("The first replay's results differed from those of a plain run.")
