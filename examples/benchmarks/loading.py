"""The host memory that weights= needs beyond the model itself, beside load_file and load_state_dict.

    python -m examples.benchmarks.loading

The device is the CPU, so the loaded model is in the process too, and its size is subtracted. For Linux only.
"""

import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fxsplit

LAYERS, WIDTH, MIB = 16, 3072, 1 << 20


def build():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(load):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    load()
    return resident_bytes("VmHWM") - before


def main():
    layer = torch.ones(WIDTH, WIDTH)
    compile = fxsplit.compile
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        save_file({f"{index}.weight": layer.clone() for index in range(LAYERS)}, file)
        print(f"The model is {LAYERS} tensors of {layer.nbytes // MIB} MiB.")
        loaders = {
            "load_state_dict": lambda: build().to_empty(device="cpu").load_state_dict(load_file(file)),
            "weights=": lambda: compile(build(), devices="cpu", weights=file),
        }
        for name, load in loaders.items():
            print(f"{name}: {(peak_bytes(load) - LAYERS * layer.nbytes) / MIB:.0f} MiB more")


if __name__ == "__main__":
    main()
