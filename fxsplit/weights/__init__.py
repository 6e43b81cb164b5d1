"""Fills a model that was built on the meta device from checkpoints, one tensor at a time.

The loader that the model would usually get, ``from_pretrained``'s or ``load_state_dict``, first runs without values
(``dry_run``). That gives each tensor a recipe (``recipes``), which is followed once its device is known.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError, some_of
from fxsplit.integrations.pretrained import members
from fxsplit.progress import phase, tracked
from fxsplit.weights.checkpoints import Checkpoint, Location
from fxsplit.weights.dry_run import Loaded, assign, dry_run
from fxsplit.weights.origins import FileOrigin
from fxsplit.weights.recipes import Recipe

#: One checkpoint for the whole model, or one for each of some submodules.
Source = Location | Mapping[str, Location]


@dataclass(frozen=True)
class Weights:
    """Values for a model's tensors, under the names that ``named_parameters`` and ``named_buffers`` give them.

    Attributes:
        stored: The checkpoint of each tensor that comes from one, and how it is made from that one's keys.
        computed: The tensors that no checkpoint holds, such as rotary tables and new heads.
    """

    model: nn.Module
    stored: Mapping[str, tuple[Checkpoint, Recipe]]
    computed: Mapping[str, Tensor]

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, model: nn.Module, source: Source, open_checkpoint: Callable[[Location], Checkpoint] = Checkpoint.open
    ) -> Iterator[Self]:
        """Give the model the ties, dtypes and settings that loading would, so that it can be planned, but no values.

        If the block fails, the model is as it was.
        """
        with phase("opening the checkpoint"):
            sources = [(path, open_checkpoint(location)) for path, location in _sources(model, source)]
        with contextlib.ExitStack() as undo:
            for module in model.modules():
                undo.callback(private.restorer(module))
            before = members(model)
            # An RNN lists its weights once more, and an assignment changes that list in place.
            undo.callback(assign, model, before)
            with phase("matching the checkpoint to the model"):
                outcomes = dry_run(model, sources)
            _take_form(model, before, outcomes, undo)
            named = {name: outcomes[name] for name, _ in (*model.named_parameters(), *model.named_buffers())}
            stored = {name: each.stored for name, each in named.items() if each.stored}
            yield cls(model, stored, {name: each.computed for name, each in named.items() if each.computed is not None})
            undo.pop_all()

    def __contains__(self, name: str) -> bool:
        return name in self.stored or name in self.computed

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """The values of the tensor ``name``, in the dtype and layout that the model has for it."""
        if name in self.computed:
            values = self.computed[name]
        else:
            checkpoint, recipe = self.stored[name]
            values = checkpoint.make(recipe)
        # Always a copy, since a view of the file would change when the model is saved over it.
        return torch.empty_like(attrgetter(name)(self.model), device=device).copy_(values)

    def origins(self) -> dict[Tensor, FileOrigin]:
        """The origin of each tensor that a file holds in the very dtype and layout that the model needs."""
        return {
            tensor: checkpoint.tensors[recipe.key]
            for name, (checkpoint, recipe) in self.stored.items()
            if recipe.key and checkpoint.tensors[recipe.key].can_hold(tensor := attrgetter(name)(self.model))
        }

    def leave_in_files(self, origins: Mapping[Tensor, FileOrigin]) -> None:
        """Make these tensors views of their files."""
        _fill((tensor, origin.view()) for tensor, origin in origins.items())

    def load(self, targets: Mapping[str, torch.device]) -> None:
        """Fill each tensor in ``targets`` that there are values for, on its device."""
        tensors = {name: attrgetter(name)(self.model) for name in targets if name in self}
        # A traceback keeps the generator, whose bar would otherwise stay.
        with contextlib.closing(
            tracked("loading weights", {name: each.numel() for name, each in tensors.items()})
        ) as names:
            _fill((tensors[name], self.read(name, targets[name])) for name in names)


def _fill(contents: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Give each tensor its values: all of them, or on failure none."""
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        for tensor, values in contents:
            _swap(tensor, values, undo)
        undo.pop_all()


def _sources(model: nn.Module, source: Source) -> list[tuple[str, Location]]:
    """Outer modules first, so that an inner module's own checkpoint wins."""
    by_path = source if isinstance(source, Mapping) else {"": source}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, location in by_path.items():
        if not isinstance(location, str | os.PathLike):
            raise FxsplitError(
                "weights must be a safetensors file or folder, a hub name, or {submodule: one of those}; "
                f"got a {type(location).__name__}."
            )
        if path not in modules:
            children = some_of(dict(model.named_children()))
            raise FxsplitError(f"weights names {path!r}, which is not a submodule. The model has {children}.")
    return [(path, by_path[path]) for path in sorted(by_path, key=len)]


def _take_form(
    model: nn.Module, before: Mapping[str, Tensor], outcomes: Mapping[str, Loaded], undo: contextlib.ExitStack
) -> None:
    """Put the model's tensors back after the dry run, with the ties, shapes and dtypes that it gave their stand-ins."""
    chosen: dict[Tensor, Tensor] = {}
    unclaimed = set(before.values())
    with torch.inference_mode(False), torch.no_grad():
        for name, outcome in outcomes.items():
            form, tensor = outcome.stand_in, before.get(name)
            if form not in chosen:
                if tensor is None or tensor not in unclaimed:
                    blank = torch.empty_like(form, device="meta")
                    trains = (form if tensor is None else tensor).requires_grad
                    tensor = nn.Parameter(blank, trains) if isinstance(form, nn.Parameter) else blank
                elif not is_lazy(form) and (
                    is_lazy(tensor) or (tensor.shape, tensor.dtype) != (form.shape, form.dtype)
                ):
                    _swap(tensor, torch.empty_like(form, device="meta"), undo)
                chosen[form] = tensor
                unclaimed.discard(tensor)
    assign(model, {name: chosen[outcome.stand_in] for name, outcome in outcomes.items()})


def _swap(tensor: Tensor, contents: Tensor, undo: contextlib.ExitStack) -> None:
    """Give ``tensor`` other contents. The Python object stays, so ties, hooks and optimizers hold."""
    kind = type(tensor)
    contents.requires_grad_(tensor.requires_grad)
    private.swap_contents(tensor, contents, getattr(kind, "cls_to_become", kind))
    undo.callback(private.swap_contents, tensor, contents, kind)
