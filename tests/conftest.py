import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# A process has one kind of accelerator, so the tests for real GPUs get a run of their own: `make test-cuda`.
ON_CUDA = os.environ.get("FXSPLIT_TEST_CUDA") == "1"
if not ON_CUDA:
    from tests import simdev

# Traces and imports make many objects that last. At Python's own threshold, collecting takes a sixth of the time.
gc.set_threshold(50_000)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not (ON_CUDA and torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU, and `make test-cuda`"))


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Collections skip what imports and earlier tests have left, which makes the suite much faster."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path_factory.mktemp("measurements")))
        yield


@pytest.fixture
def ctrl_c_raises():
    """A job that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def fresh_devices():
    """Every test fails on a race or a device-side assert that the simulator saw."""
    if not ON_CUDA:
        simdev.reset()
        simdev.hazards()
    torch.manual_seed(0)
    yield
    if not ON_CUDA:
        assert not (hazards := simdev.hazards()), hazards
