"""What one process can run, and ranks cannot."""

from __future__ import annotations

from collections.abc import Collection

from fxsplit.capture.program import Program, info
from fxsplit.errors import FxsplitError
from fxsplit.integrations import OpaqueLayer
from fxsplit.ranks.retired import is_retired
from fxsplit.ranks.stages import written_tensors


def refusal(reason: object) -> FxsplitError:
    return FxsplitError(
        f"The model {reason}, so a graph of it would not give the same results, and ranks run only graphs. "
        "Change that, or use fxsplit.compile in one process, which can run the model's own Python."
    )


def check_program(program: Program, held: Collection[str]) -> None:
    """Refuse what one process can run as a graph, but several cannot. ``held`` are the model's own tensors."""
    if program.results.kinds:
        raise FxsplitError("The call takes or returns a KV cache, which ranks do not keep. Pass use_cache=False.")
    for name, tensor in program.tensors.items():
        if name not in held and (tensor.requires_grad or is_retired(tensor) or name in written_tensors(program)):
            raise FxsplitError(
                f"The call trains or changes a tensor of shape {list(tensor.shape)} that it does not reach through the "
                "model. Make it a parameter or buffer of the model, and use it in forward."
            )
    if node := next((node for node in program.inputs if program.training and info(node).requires_grad), None):
        raise FxsplitError(f"The input {node.target} requires a gradient, which ranks do not return. Detach it.")
    if node := next((node for node in program.ops if isinstance(node.target, OpaqueLayer)), None):
        raise FxsplitError(
            f"fxsplit.distributed cannot run quantized layers, such as {node.name}. Use fxsplit.compile."
        )
