"""Runs a model's own loader with meta tensors in place of the model's and of the checkpoint's."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fxsplit.errors import FxsplitError, some_of, warn
from fxsplit.integrations.pretrained import has_own_loader, initialize, load_state, members
from fxsplit.weights.checkpoints import Checkpoint
from fxsplit.weights.recipe_recorder import RecipeRecorder
from fxsplit.weights.recipes import Recipe


@dataclass(frozen=True)
class Loaded:
    """What loading leaves under one name. Names whose ``stand_in`` is the same object are tied.

    Attributes:
        stored: Set if its values come from a checkpoint.
        computed: Its values, if the loader made them up. With neither, the model's own values stay.
    """

    stand_in: Tensor
    stored: tuple[Checkpoint, Recipe] | None = None
    computed: Tensor | None = None


def dry_run(model: nn.Module, sources: Sequence[tuple[str, Checkpoint]]) -> dict[str, Loaded]:
    """Load each checkpoint into the submodule at its path. This leaves the stand-ins in the model."""
    recorder = RecipeRecorder()
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), recorder:
        own = _put_stand_ins(model, recorder)
        for path, checkpoint in sources:
            _load(model.get_submodule(path), checkpoint, recorder, own)
        # Taken now, since a model's initialization may overwrite more than what is missing.
        outcomes = _outcomes(model, recorder, own)
        if empty := [name for name in members(model) if name not in outcomes]:
            filled = [name for name, outcome in outcomes.items() if outcome.stored]
            initialize(model, empty, filled, [path for path, _ in sources])
            outcomes = _outcomes(model, recorder, own) | outcomes
        for module, name, tensor in _meta_attributes(model):
            if recorder.has_values(tensor):
                vars(module)[name] = recorder.values(tensor).clone()
    _check_complete(model, outcomes)
    return {name: outcomes[name] for name in members(model)}


def assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        owner, _, member = name.rpartition(".")
        setattr(model.get_submodule(owner), member, tensor)


def _put_stand_ins(model: nn.Module, recorder: RecipeRecorder) -> dict[Tensor, int]:
    """Replace each tensor by a meta one. Return those whose originals have values, with ``recorder.revision``."""
    made: dict[Any, Tensor] = {}
    own = {}
    for name, tensor in members(model).items():
        if (identity := _identity(tensor)) not in made:
            made[identity] = _stand_in(tensor)
            if not tensor.is_meta and not is_lazy(tensor):
                own[made[identity]] = recorder.revision(made[identity])
        assign(model, {name: made[identity]})
    return own


def _identity(tensor: Tensor) -> Any:
    """``init_empty_weights`` makes a new ``Parameter`` at each assignment, so only their storage shows a tie."""
    if is_lazy(tensor) or not tensor.is_meta:
        return id(tensor)
    return type(tensor), tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _stand_in(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):
        return type(tensor)(tensor.requires_grad, device="meta", dtype=tensor.dtype)  # type: ignore[call-arg, arg-type]
    empty = torch.empty_like(tensor) if tensor.is_meta else tensor.detach().to("meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _load(module: nn.Module, checkpoint: Checkpoint, recorder: RecipeRecorder, own: Mapping[Tensor, int]) -> None:
    state = {key: recorder.stand_in(checkpoint, key) for key in checkpoint.tensors}
    kind = type(module).__name__
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            unused = load_state(module, state, checkpoint.settings, own, recorder.values)
    except FxsplitError:
        raise
    except Exception as error:
        lines = [line.strip().rstrip(".") for line in str(error).splitlines()]
        faults = [line for line in lines if line and not line.endswith(":")]
        raise FxsplitError(
            f"{checkpoint.source} does not fit this {kind}. {some_of(faults, '. ')}. "
            "Build the model from the checkpoint's config, and use a checkpoint that is not quantized."
        ) from error
    filled = {name for name, tensor in members(module).items() if not is_lazy(tensor) and recorder.is_stored(tensor)}
    if not filled:
        raise FxsplitError(
            f"{checkpoint.source} is not a checkpoint of this {kind}. It has "
            f"{some_of(checkpoint.tensors)}, and the model needs {some_of(members(module))}."
        )
    if unused:
        warn(f"The model has no use for {some_of(sorted(unused))} in {checkpoint.source}.")
    _check_kept(module, checkpoint.source, filled, own)


def _check_kept(module: nn.Module, source: str, filled: Collection[str], own: Mapping[Tensor, int]) -> None:
    """Refuse a checkpoint that lacks keys, even where the model has values, which may be random.

    Exceptions are a library's own loader, and a layer that was built with values while others are on the meta device.
    """
    saved = {name: each for name, each in module.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    # Batch norm's own loader adds its counter to an old checkpoint.
    kept = [name for name, each in saved.items() if each in own and name not in filled and "num_batches" not in name]
    on_meta = {name.rpartition(".")[0] for name, each in saved.items() if each not in own}
    unmeant = [name for name in kept if not on_meta or name.rpartition(".")[0] in on_meta]
    if unmeant and not has_own_loader(module):
        raise FxsplitError(
            f"{source} has no values for {some_of(unmeant)}. Give a checkpoint that was saved from this model, "
            "or build only the layers that it holds on the meta device."
        )
    if kept:
        warn(f"{source} lacks {some_of(kept)}, so the model's own values stay.")


def _outcomes(model: nn.Module, recorder: RecipeRecorder, own: Mapping[Tensor, int]) -> dict[str, Loaded]:
    outcomes = {}
    for name, tensor in members(model).items():
        if is_lazy(tensor) or (tensor in own and own[tensor] == recorder.revision(tensor)):
            outcomes[name] = Loaded(tensor)
        elif recorder.has_values(tensor):
            checkpoint, recipe = recorder.recipe(tensor)
            if checkpoint is None:
                outcomes[name] = Loaded(tensor, computed=recorder.values(tensor).detach())
            else:
                _check_not_quantized(name, tensor, checkpoint, recipe)
                outcomes[name] = Loaded(tensor, stored=(checkpoint, recipe))
    return outcomes


def _check_not_quantized(name: str, tensor: Tensor, checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Quantized weights mean nothing without their scales."""
    stored = [checkpoint.tensors[key].dtype for key in recipe.keys]
    if isinstance(tensor, nn.Parameter) and all(dtype.itemsize == 1 and dtype != tensor.dtype for dtype in stored):
        raise FxsplitError(
            f"{checkpoint.source} is quantized: it holds {name} as {stored[0]}, and the model needs {tensor.dtype}. "
            "Load it with from_pretrained, and compile the result."
        )


def _meta_attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and value.is_meta:
                yield module, name, value


def _check_complete(model: nn.Module, outcomes: Mapping[str, Loaded]) -> None:
    empty = {tensor: name for name, tensor in reversed(members(model).items()) if name not in outcomes}
    saved = {tensor for tensor in model.state_dict(keep_vars=True).values() if torch.is_tensor(tensor)}
    if missing := [name for tensor, name in reversed(empty.items()) if tensor in saved]:
        raise FxsplitError(
            f"The checkpoint has no values for {some_of(missing)}. Give one that was saved from this model and is not "
            "quantized, or build those layers off the meta device. Add adapters after compiling."
        )
    paths = {module: path for path, module in model.named_modules()}
    # What has a history, or belongs to a hook such as that of weight_norm, is made again by each call.
    attributes = [
        f"{paths[module]}.{name}".lstrip(".")
        for module, name, tensor in _meta_attributes(model)
        if tensor.grad_fn is None and not any(each.startswith(f"{name}_") for each in members(module))
    ]
    if lost := [*reversed(empty.values()), *attributes]:
        raise FxsplitError(
            f"No checkpoint holds {some_of(lost)}, which the model computed on the meta device. "
            'Compute them with device="cpu", or assign their values before compiling.'
        )
