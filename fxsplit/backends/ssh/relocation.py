"""Moves a model's tensors to other machines and back. Each stays the same object, so ties and optimizers hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.backends.ssh.kept_copies import in_kept_memory
from fxsplit.backends.ssh.stream import stream_at
from fxsplit.backends.ssh.tensor import Form, RemoteParameter, RemoteTensor, check, download_all, upload, with_snapshots
from fxsplit.devices import States, is_plain
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import with_cleanup
from fxsplit.progress import tracked


def relocate(model: nn.Module, targets: Mapping[Tensor, torch.device], states: States) -> None:
    """Do the part of a move that crosses machines. What comes back to this one is left on its CPU."""
    returning = [each for each, target in targets.items() if isinstance(each, RemoteTensor) and not stream_at(target)]
    leaving = {each: stream for each, target in targets.items() if (stream := stream_at(target))}
    if not (returning or leaving):
        return
    if odd := next((type(each) for each in leaving if not is_plain(each)), None):
        raise FxsplitError(f"A {odd.__name__} cannot be sent to another machine. Pin its layer to a device here.")

    # Nothing of the model changes until every copy has arrived.
    held = {each: _with_gradient_and_state(each, states) for each in (*returning, *leaving)}
    remote = [each for tensor in returning for each in held[tensor] if isinstance(each, RemoteTensor)]
    fetched = {handle: in_kept_memory(handle, values) for handle, values in download_all(remote).items()}
    copies: dict[Tensor, Tensor] = {each: fetched[each.handle] for each in remote}
    sizes = {tensor: sum(each.nbytes for each in held[tensor]) for tensor in leaving}
    for tensor in tracked("sending weights", sizes):
        copies |= {each: upload(each.detach(), leaving[tensor]) for each in held[tensor]}
    check(copies.values())
    gradients = {each: copies.get(each.grad, each.grad) for each in held if each.is_leaf and each.grad is not None}

    def commit() -> None:
        for tensor in held:
            become(tensor, copies[tensor])
            if tensor in gradients:
                tensor.grad = gradients[tensor]
            for state, _ in states.get(tensor, ()):
                state.update({name: copies.get(each, each) for name, each in state.items() if isinstance(each, Tensor)})
        adopt(model)

    with_cleanup(lambda: None, commit)


def become(tensor: Tensor, values: Tensor) -> None:
    """Turn ``tensor`` into ``values``. It keeps its identity, attributes and hooks. Safe to repeat after Ctrl-C."""
    is_parameter, requires_grad = isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf
    alias: Tensor
    kind: type[Tensor]
    if isinstance(values, RemoteTensor):
        vars(tensor)["handle"] = values.handle
        alias, kind = RemoteTensor(values.handle, Form.of(values)), RemoteParameter if is_parameter else RemoteTensor
    else:
        vars(tensor).pop("handle", None)
        alias, kind = values.data, nn.Parameter if is_parameter else Tensor
    private.swap_contents(tensor, alias.requires_grad_(requires_grad), kind)


def adopt(model: nn.Module) -> None:
    """Have ``state_dict`` fetch the model's remote tensors, if it has any."""
    for module in model.modules():
        private.remove_state_dict_hooks(module, (_fetch_state, _fetch_state_if_outermost))
        if any(isinstance(each, RemoteTensor) for each in (*module.parameters(), *module.buffers())):
            module.register_state_dict_post_hook(_fetch_state if module is model else _fetch_state_if_outermost)


def _with_gradient_and_state(tensor: Tensor, states: States) -> list[Tensor]:
    state: Iterable[Any] = (each for own, _ in states.get(tensor, ()) for name, each in own.items() if name != "step")
    return [each for each in (tensor, tensor.grad if tensor.is_leaf else None, *state) if isinstance(each, Tensor)]


def _fetch_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Fetch the values, since safetensors and the like read memory. ``keep_vars`` still gives the model's own."""
    state.update(with_snapshots(dict(state), kept={*module.parameters(), *module.buffers()}))


def _fetch_state_if_outermost(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if not prefix:
        _fetch_state(module, state, prefix, metadata)
