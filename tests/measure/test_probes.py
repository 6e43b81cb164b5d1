"""Measuring cannot break a device, hides none of its errors, and leaves the rest of the process alone."""

import contextlib
import io
import itertools
import logging
import signal
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsplit
from fxsplit.api import planner_for
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import op_name
from fxsplit.measure import clock, probes
from fxsplit.measure.cases import case_of
from fxsplit.measure.optimizers import optimizer_cost
from fxsplit.measure.profile import able_to_run, measure
from fxsplit.measure.timing import timers_for
from fxsplit.measure.values import can_make_up, made_up
from fxsplit.options import parse_options
from fxsplit.passes.batching import Batching
from tests import simdev
from tests.device_memory import cap
from tests.support import report

SIM = torch.device("sim:0")


class Applying(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x, *rest):
        return self.function(super().forward(x), *rest)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path))


def traced(function, *rest, devices="sim:0"):
    model = Applying(function)
    options = parse_options(model, {"devices": devices})
    inputs = Inputs.of((torch.randn(4, 8), *rest), {})
    return planner_for(model, inputs, options).program, options.devices


def measured(function, *rest, devices="sim:0"):
    program, devices = traced(function, *rest, devices=devices)
    return program, measure(program, Batching(), timers_for(devices), [1])


ROWS, MASK = torch.tensor([3, 0, 1, 1]), torch.arange(8).expand(4, 8) < 2
INDEXING = {
    "masked_scatter": (lambda h, mask, source: h.masked_scatter(mask, source), MASK, torch.ones(8)),
    "repeat_interleave": (lambda h, counts: h.repeat_interleave(counts, 0, output_size=5), ROWS),
    "one_hot": (lambda h, rows: h * F.one_hot(rows, 8), ROWS),
    "embedding": (lambda h, rows: F.embedding(rows, h), ROWS),
    "embedding_bag": (lambda h, rows, offsets: F.embedding_bag(rows, h, offsets), ROWS, torch.tensor([0, 2])),
    "index": (lambda h, rows: h[rows, rows] + h[:, rows].sum(), ROWS),
    "gather": (lambda h, rows: h.gather(0, rows[None]).scatter_add(1, rows[None], h[:1, :4]), ROWS),
    "index_add": (lambda h, rows: h.index_add(0, rows, h).index_select(1, rows), ROWS),
    "division": (lambda h, rows: h * (7 // (rows + 1) % (rows + 2))[:, None], ROWS),
    "losses": (lambda h, rows: F.cross_entropy(h, rows) + F.binary_cross_entropy(h.sigmoid(), h.softmax(1)), ROWS),
}


@pytest.mark.parametrize("name", INDEXING)
def test_no_probe_fails_on_its_values(name, monkeypatch):
    timings, time_case = [], probes._time
    monkeypatch.setattr(probes, "_time", lambda *args: (timings.append(None), timings.append(time_case(*args)))[0])
    measured(*INDEXING[name])
    assert 0 < timings.count(None) == len(timings) / 2
    assert not simdev.hazards()


def test_indices_are_spread_over_the_table():
    program, _ = traced(lambda h, ids: F.embedding(ids, h.view(32, 1)), torch.zeros(2000, dtype=torch.long))
    case = case_of(program, program.ops[-1])
    assert can_make_up(case)
    assert made_up(case, SIM)[1].cpu().unique().tolist() == list(range(32))


def test_an_error_of_the_device_is_not_swallowed(monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("an illegal memory access")

    monkeypatch.setattr(probes, "_time", fail)
    with pytest.raises(torch.AcceleratorError, match=r"(?s)illegal memory access.*timing this op on sim:0"):
        measured(torch.tanh)


def test_a_device_that_lacks_an_op_is_ruled_out_for_it():
    program, profiles = measured(lambda h: torch.cdist(h.half(), h.half()), devices="sim:0,cpu")
    assert [op_name(node) for node in profiles[1].lacking] == ["cdist"]
    profiles[0] = type(profiles[0])({}, {})
    assert able_to_run(program.ops, frozenset({0, 1}), profiles) == {0}
    assert able_to_run(program.ops[:1], frozenset({0, 1}), profiles) == {0, 1}
    assert able_to_run(program.ops, frozenset({1}), profiles) == {1}


def dropping(h):
    h = F.dropout(h, 0.5) + torch.rand_like(h) + torch.randn(4, 8, device=h.device)
    return F.scaled_dot_product_attention(*[h[None, None]] * 3, dropout_p=0.5)


@pytest.mark.parametrize("devices", ["sim:0", "cpu"])
def test_random_ops_are_costed_without_the_shared_generator(devices, monkeypatch):
    program, devices = traced(dropping, devices=devices)
    before = torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", None)
    (profile,) = measure(program, Batching(), timers_for(devices), [1])
    assert torch.equal(torch.get_rng_state(), before)
    assert all(timing.forward_s > 0 for node, timing in profile.timings[1].items() if "drop" in op_name(node))


def test_an_optimizer_that_draws_leaves_the_shared_generator_alone():
    class Noisy(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data += torch.randn(64, 64)

    before = torch.get_rng_state()
    optimizer_cost(Noisy)
    assert torch.equal(torch.get_rng_state(), before)


def test_other_threads_keep_their_warnings_logs_and_output(monkeypatch):
    program, devices = traced(torch.tanh)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr("fxsplit.progress.PATIENCE_S", 0.0)
    logger, seen = logging.getLogger("torch._subclasses.fake_tensor"), set()

    def look():
        record = logger.makeRecord("", logging.ERROR, "", 0, "", (), None)
        seen.add((id(warnings.filters), id(sys.stdout), logger.disabled, bool(logger.filter(record))))

    def look_from_another_thread(frame, event, _):
        if event == "call" and frame.f_code.co_name == "bound_to":
            thread = threading.Thread(target=look)
            thread.start(), thread.join()

    with contextlib.redirect_stderr(io.StringIO()):
        look()
        try:
            sys.setprofile(look_from_another_thread)
            fxsplit.measure.footprint._on_fakes.cache_clear()
            measure(program, Batching(), timers_for(devices), [1])
        finally:
            sys.setprofile(None)
    assert len(seen) == 1


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_in_any_context_manager_leaves_no_mode_on(monkeypatch, tmp_path):
    program, devices = traced(torch.tanh, devices="sim:1")

    def state():
        modes = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()
        return *modes, torch.accelerator.current_device_index(), type(torch.empty(0))

    def interrupt(frame, event, _):
        nonlocal countdown
        if event == "return" and frame.f_code.co_name == "__enter__" and "torch" in frame.f_code.co_filename:
            countdown -= 1
            if countdown == 0:
                signal.raise_signal(signal.SIGINT)

    before = state()
    for moment in (1, 2, 3, 5, 8, 10, 13):
        countdown = moment
        monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path / str(moment)))
        fxsplit.measure.footprint._on_fakes.cache_clear()
        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                measure(program, Batching(), timers_for(devices), [1])
        finally:
            sys.setprofile(None)
        assert state() == before


def test_calibration_waits_for_the_clocks_to_rise(monkeypatch):
    simdev.set_device(0, slowdown=40)
    (device,) = parse_options(nn.Identity(), {"devices": "sim:0"}).devices
    warm = clock.Clock(device).calibrate()
    slowdowns, time = itertools.chain([120, 120, 80, 60], itertools.repeat(40)), clock.Clock.time

    def rising(self, steps):
        simdev.set_device(0, slowdown=next(slowdowns))
        return time(self, steps)

    monkeypatch.setattr(clock.Clock, "time", rising)
    monkeypatch.setattr(clock, "_STEADY_S", 0.3)
    assert clock.Clock(device).calibrate().flops_per_s == pytest.approx(warm.flops_per_s, rel=0.1)


@pytest.mark.parametrize("limit", [None, "1TiB"])
def test_some_memory_is_held_back_whatever_the_limit(limit):
    cap(["sim:0"], 100 << 20)
    limits = limit and {"sim:0": limit}
    plan = fxsplit.plan(nn.Linear(8, 8), devices="sim:0", max_memory=limits, example_args=(torch.randn(4, 8),))
    assert report(plan)["devices"][0]["capacity_bytes"] == pytest.approx(95 << 20, rel=0.01)
