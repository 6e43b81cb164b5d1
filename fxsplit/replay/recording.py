"""A decoding step's graphs, with the buffers that they read and write."""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import alias_of, info, writes
from fxsplit.capture.sizes import Shapes
from fxsplit.replay.cache_buffer import CacheBuffer
from fxsplit.replay.decoding_step import WINDOW_ROOM, DecodingStep, Piece
from fxsplit.replay.device_graphs import DeviceGraphs
from fxsplit.replay.padding import TOKENS, WINDOW_START
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.transfers import transfer


class _Progress(NamedTuple):
    """How far an answer has come: the shapes of a step's inputs, and where its sliding windows start."""

    shapes: Shapes
    start: int

    def after(self, last: _Progress) -> _Progress:
        """The next step, if all goes on growing as it has since the ``last``."""
        pairs = list(zip(self.shapes, last.shapes, strict=True))
        grown = {(new, old): tuple(2 * a - b for a, b in zip(new, old, strict=True)) for new, old in set(pairs)}
        return _Progress(tuple(map(grown.__getitem__, pairs)), 2 * self.start - last.start)


_NOTHING_AHEAD: tuple[_Progress | None, Sequence[Tensor], dict[Node, Tensor]] = None, (), {}


class Recording:
    """Serves the calls of a step that fit in ``capacity``, for one thread at a time. Its first run records.

    It does not keep the weights' memory alive, and so costs nothing more when they are converted or moved.

    Attributes:
        size_bytes: What it has reserved on each accelerator.
    """

    def __init__(self, step: DecodingStep, inputs: Inputs, capacity: Batch) -> None:
        self.step, self._capacity, self._context, self._kinds = step, capacity, _context(step), _kinds(inputs.tensors)
        self.size_bytes = Counter[torch.device]()
        shapes = zip(step.positions, step.buffer_shapes(capacity), strict=True)
        self._buffers = [CacheBuffer(inputs.tensors[at], shape) for at, shape in shapes]
        #: The values that stay at one address, and the fixed copies of others.
        self._fixed = {each.given: buffer.memory for each, buffer in zip(step.cached, self._buffers, strict=True)}
        self._fixed |= step.weights
        self._copies: dict[tuple[Node, torch.device], Tensor] = {}
        self._graphs = {location: DeviceGraphs(location) for location in step.accelerators}
        #: For each piece that has been recorded: what must be copied in, and what replays it.
        self._replays: dict[Piece, tuple[list[Node], Callable[[], None]]] = {}
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._addresses: list[int] = []
        self._state: list[Any] = []
        #: The last step, the one that is expected next, and what has been launched for that.
        self._last: _Progress | None = None
        self._guess: _Progress | None = None
        self._ahead = _NOTHING_AHEAD

    def can_run(self, inputs: Inputs) -> bool:
        """Whether a replay would stay within memory that exists. It need not be what the model would do."""
        return _kinds(inputs.tensors) == self._kinds and self._has_room(inputs.shapes) and self._is_intact()

    def has_same_weights(self) -> bool:
        return _described(self.step.state()) == self._state

    def run_ahead(self, own: Sequence[Tensor]) -> bool:
        """Launch the next step from the call's ``own`` tensors if they have grown as before, and say whether."""
        guess, self._guess = self._guess, None
        if guess is None or _kinds(own) != self._kinds[: len(own)] or len(own) < self.step.inputs_read:
            return False
        if any(each.shape != shape for each, shape in zip(own, guess.shapes, strict=False)) or not self._is_intact():
            return False
        self._ahead = guess, own, self._launch(own, guess)
        return True

    def run(self, inputs: Inputs) -> list[Any] | None:
        """The leaves of the step's result, or None if someone holds a view of what would have to be overwritten."""
        (guess, own, values), last, tensors = self._ahead, self._last, inputs.tensors
        self._ahead, self._guess = _NOTHING_AHEAD, None
        start, missing = self._locate([tensors[at] for at in self.step.positions])
        if not all(buffer.load(tensor) for buffer, tensor in missing):
            return None
        self._last = now = _Progress(inputs.shapes, start)
        if missing or now != guess or not all(map(operator.is_, own, tensors)):
            values = self._launch(tensors, now)
        if not self._state:
            self._note_addresses()
        leaves = self._leaves(values | dict(zip(self.step.inputs, tensors, strict=True)), self._sizes(now), start)
        if last and not missing and (guess := now.after(last)).start <= WINDOW_ROOM and self._has_room(guess.shapes):
            self._guess = guess
        return leaves

    def stand_ins(self, inputs: Inputs) -> Inputs:
        """``inputs`` with the strides that they would have without the buffers, to find the call's graph by."""
        tensors = list(inputs.tensors)
        for at, buffer in zip(self.step.positions, self._buffers, strict=True):
            tensors[at] = buffer.stand_in(tensors[at])
        by_id = dict(zip(map(id, inputs.tensors), tensors, strict=True))
        return dataclasses.replace(inputs, tensors=tensors, leaves=[by_id.get(id(at), at) for at in inputs.leaves])

    def reclaim(self) -> bool:
        """Give the cache its own memory back. Returns whether nobody else still holds a part of the buffers."""
        self._last, self._guess, self._ahead = None, None, _NOTHING_AHEAD
        return not sum(not buffer.reclaim() for buffer in self._buffers)

    def discard(self) -> None:
        """Like ``reclaim``, but each buffer is freed as soon as it has been copied."""
        self._ahead = _NOTHING_AHEAD
        for held in (self._replays, self._fixed, self._copies, self._graphs):
            held.clear()
        while self._buffers:
            self._buffers.pop().reclaim()

    def _has_room(self, shapes: Shapes) -> bool:
        step, sizes, capacity = self.step, self._sizes(_Progress(shapes, 0)).sizes, self._capacity.sizes
        return (
            step.fits(shapes)
            and all(sizes[each.name] <= capacity[each.name] for each in step.padded)
            and all(sizes[each.name] == capacity[each.name] for each in step.frozen)
        )

    def _is_intact(self) -> bool:
        addresses = [(storage := each()) is not None and storage.data_ptr() for each in self._storages]
        return addresses == self._addresses and _context(self.step) == self._context

    def _sizes(self, progress: _Progress) -> Batch:
        sizes = {name: progress.shapes[index][dim] for name, (index, dim) in self.step.program.symbols.items()}
        return Batch(sizes | {WINDOW_START.name: progress.start})

    def _locate(self, cached: Sequence[Tensor]) -> tuple[int, list[tuple[CacheBuffer, Tensor]]]:
        """Where the sliding windows start, and which of the cache's tensors are not in their buffers yet."""
        rows = [
            (slides, at, each, at.start_of(each))
            for slides, at, each in zip(self._slides, self._buffers, cached, strict=True)
        ]
        starts = {start for slides, _, _, start in rows if slides}
        window = starts.pop() if len(starts) == 1 else None
        window = window if window is not None and window <= WINDOW_ROOM else 0
        return window, [(buffer, tensor) for slides, buffer, tensor, start in rows if start != slides * window]

    def _launch(self, tensors: Sequence[Tensor], progress: _Progress) -> dict[Node, Tensor]:
        values = dict(zip(self.step.inputs, tensors, strict=False)) | self._fixed
        sizes, copied = self._sizes(progress), set[Any]()
        for piece in self.step.pieces:
            self._run_piece(piece, values, sizes, copied)
        return values

    @functools.cached_property
    def _slides(self) -> list[bool]:
        return [each.slides for each in self.step.cached]

    def _run_piece(self, piece: Piece, values: dict[Node, Tensor], sizes: Batch, copied: set[Any]) -> None:
        stage, location = piece.stage, piece.location
        if piece.is_recorded:
            changing, replay = self._replays.get(piece) or self._record(piece, values)
            for node in changing:
                self._fixed_copy(node, values[node], location, copied)
            return replay()
        if piece.is_prologue:
            results = stage.run([transfer(values[node], location) for node in stage.inputs], sizes, 0, 0)
        else:
            results = stage.run(self._operands(piece, values, copied), self._capacity, 0, 0)
        values.update(zip(stage.outputs, results, strict=True))

    def _record(self, piece: Piece, values: dict[Node, Tensor]) -> tuple[list[Node], Callable[[], None]]:
        stage = piece.stage
        run = functools.partial(stage.run, self._operands(piece, values, set()), self._capacity, 0, 0)
        # Views launch nothing, and CUDA warns of an empty graph.
        is_empty = all(alias_of(node) and not writes(node) for node in stage.nodes)
        replay, results = (lambda: None, run()) if is_empty else self._graphs[piece.location].record(run)
        self._replays[piece] = [node for node in stage.inputs if self._needs_copy(node, values[node], piece)], replay
        for table in (self._fixed, values):
            table.update(zip(stage.outputs, results, strict=True))
        return self._replays[piece]

    def _operands(self, piece: Piece, values: Mapping[Node, Tensor], copied: set[Any]) -> list[Tensor]:
        given = ((node, values[node]) for node in piece.stage.inputs)
        return [
            self._fixed_copy(*each, piece.location, copied) if self._needs_copy(*each, piece) else each[1]
            for each in given
        ]

    def _needs_copy(self, node: Node, value: Tensor, piece: Piece) -> bool:
        step, is_elsewhere = self.step, value.device != piece.location
        if node in self._fixed:
            return is_elsewhere
        lacks_padding = (node.op == "placeholder" or node in step.prologue) and bool(step.padded_dims(node))
        return is_elsewhere or piece.is_recorded or lacks_padding or node in step.written

    def _fixed_copy(self, node: Node, value: Tensor, location: torch.device, copied: set[Any]) -> Tensor:
        """``value`` at a fixed address, padded, and with its dimensions in the order that the trace saw."""
        if (key := (node, location)) not in self._copies:
            tensor = info(node)
            shape = list(map(self._capacity.size, tensor.shape)) if self.step.padded_dims(node) else value.shape
            order = tensor.order if 0 not in tensor.stride else list(range(len(shape)))
            self._copies[key] = torch.empty_permuted(shape, order, dtype=value.dtype, device=location).zero_()
        if key not in copied:
            _corner(self._copies[key], value.shape).copy_(value)
            copied.add(key)
        return self._copies[key]

    def _leaves(self, values: Mapping[Node, Tensor], sizes: Batch, start: int) -> list[Any]:
        step, own, found = self.step, self.step.program.results.own_leaves, dict[Node, Tensor]()
        for each, slides, buffer in zip(step.cached, self._slides, self._buffers, strict=True):
            length, end = (sizes.size(info(node).shape[TOKENS]) for node in (each.kept, each.whole))
            found[each.kept] = buffer.lend(length, slides * start + end)
        # The caller copies these to the inputs that they belong to.
        for node, final in zip(reversed(step.written), reversed(step.leaves), strict=False):
            found[final] = self._copies[node, values[node].device] if final is node else values[final]

        def result(position: int, leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return sizes.size(leaf) if isinstance(leaf, sympy.Basic) else leaf
            if leaf not in found:
                value = values[leaf]
                is_given = leaf.op == "placeholder"
                found[leaf] = value if is_given else _corner(value, tuple(map(sizes.size, info(leaf).shape))).clone()
            if position < own and step.output_device is not None:
                found[leaf] = transfer(found[leaf], step.output_device)
            return found[leaf]

        return [result(*each) for each in enumerate(step.leaves)]

    def _note_addresses(self) -> None:
        state = self.step.state()
        storages = [each.untyped_storage() for each in state if isinstance(each, Tensor)]
        self._storages, self._addresses = list(map(weakref.ref, storages)), [each.data_ptr() for each in storages]
        self._state = _described(state)
        users = Counter(map(private.storage_id, set(self._fixed.values())))
        for buffer in self._buffers:
            buffer.users = users[private.storage_id(buffer.memory)]


def _kinds(tensors: Sequence[Tensor]) -> list[Any]:
    return [(each.dtype, each.device, each.dim()) for each in tensors]


def _context(step: DecodingStep) -> list[Any]:
    """A graph keeps the kernels that were chosen when it was recorded, so the settings that choose them count."""
    streams, cuda = map(torch.accelerator.current_stream, step.accelerators), torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    kernels = attention, cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()
    return [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), kernels, *streams]


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


def _described(state: Sequence[Any]) -> list[Any]:
    return [(each.data_ptr(), each.stride()) if isinstance(each, Tensor) else each for each in state]
