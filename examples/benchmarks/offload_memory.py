"""The host memory that a model needs with offload=True, when max_memory leaves the rest of it in its file.

    python -m examples.benchmarks.offload_memory

The device is simulated, so its memory is in this process too, and is subtracted. For Linux only.
"""

import gc
import re
import tempfile
import threading
from pathlib import Path

from tests import simdev

# isort: split
import torch
from safetensors.torch import save_file
from torch import nn

import fxsplit

LAYERS, WIDTH, MIB = 32, 3072, 1 << 20
DEVICE_MIB, LIMITS_MIB = 256, (128, 512, 2048)


def resident_bytes(*fields):
    status = Path("/proc/self/status").read_text()
    return sum(1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in fields)


def own_bytes():
    """What the system cannot take back, unlike the pages of a file. Pinned memory is in it."""
    return resident_bytes("RssAnon", "RssShmem") - torch.accelerator.memory_allocated(0)


def peaks(action):
    """The most that ``action`` adds to the process's own memory, and to its pages of files."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append((min(own_bytes(), own_bytes()), resident_bytes("RssFile")))

    before, watcher = (own_bytes(), resident_bytes("RssFile")), threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return [max(each) - start for each, start in zip(zip(*samples, strict=True), before, strict=True)]


@torch.no_grad()
def run(file, layers, limit_mib):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))).requires_grad_(False)
    fxsplit.compile(model, devices="sim:0", offload=True, weights=file, max_memory={"cpu": limit_mib * MIB})
    for _ in range(3):
        model(torch.randn(4, WIDTH))


def main():
    simdev.set_device(0, memory=DEVICE_MIB * MIB)
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.safetensors"), Path(folder, "large.safetensors")
        for file, layers in ((small, 8), (large, LAYERS)):
            save_file({f"{index}.weight": torch.eye(WIDTH) for index in range(layers)}, file)
        run(small, 8, 1)  # so that imports are not counted
        print(f"The model has {large.stat().st_size // MIB} MiB, and the simulated device {DEVICE_MIB} MiB.")
        for limit_mib in LIMITS_MIB:
            gc.collect()
            own, cached = peaks(lambda limit_mib=limit_mib: run(large, LAYERS, limit_mib))
            share = own / MIB / limit_mib
            print(f"{limit_mib} MiB allowed: {own / MIB:.0f} used ({share:.2f}), and {cached / MIB:.0f} of file cache")


if __name__ == "__main__":
    main()
