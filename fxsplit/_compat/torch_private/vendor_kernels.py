"""The kernels that CUDA runs for some of torch's ops."""

from __future__ import annotations

from typing import Any

import torch

from fxsplit._compat.features import Feature, find

_ESTIMATES = Feature("estimate attention on a GPU that is not present")
flash_attention = _ESTIMATES.needs("torch:ops.aten._scaled_dot_product_flash_attention")
efficient_attention = _ESTIMATES.needs("torch:ops.aten._scaled_dot_product_efficient_attention")
plain_attention = _ESTIMATES.needs("torch:ops.aten._scaled_dot_product_attention_math")
#: The matrix product of a mixture of experts, with a group of rows for each expert.
GROUPED_MM = find("torch:ops.aten._grouped_mm.default", otherwise=object())
_flatten_weights = find("torch:_cudnn_rnn_flatten_weight", otherwise=lambda *_: None)


def pack_for_cudnn(op: Any, named: dict[str, Any]) -> None:
    """Put a recurrent op's weights in one buffer, as ``flatten_parameters`` does. cuDNN would copy them, and warn."""
    weights, layers, states = list(named["params"]), named["num_layers"], named["hx"]
    if not torch.backends.cudnn.is_acceptable(weights[0]):
        return
    widths = [each.shape[-1] for each in (states if isinstance(states, list | tuple) else [states])]
    mode = ["rnn_relu", "rnn_tanh", "lstm", "gru"].index(op.overloadpacket.__name__)
    sizes = weights[0].shape[1], mode, widths[-1], widths[0] if widths[0] != widths[-1] else 0, layers
    each_layer = len(weights) // (layers * (1 + named["bidirectional"]))
    with torch.no_grad():
        _flatten_weights(weights, each_layer, *sizes, named["batch_first"], named["bidirectional"])
