import pytest
import torch
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim:0")
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    # bitsandbytes would spend minutes compiling its kernels for the simulated devices.
    with torch.compiler.set_stance("force_eager"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
