"""Errors inside fxsplit, Ctrl-C and other threads."""

import copy
import itertools
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsplit
from fxsplit._compat import torch_private as private
from tests.support import TWO, assert_close, assert_same_step, balanced, devices_of, report, split


class Counting(nn.Sequential):
    calls = 0

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


CAPTURE = ["fxsplit.residency.call_planner.capture_costliest", "fxsplit.frontend.dispatch.capture"]
FAULTS = {
    "capture": CAPTURE,
    "passes": ["fxsplit.planning.step.find_sites", "fxsplit.frontend.dispatch.Executable"],
    "lowering": ["fxsplit.frontend.dispatch.Executable.prepare"],
}


@pytest.mark.parametrize("options", [{}, {"split_at": [1]}, {"example_args": (torch.ones(4, 8),)}], ids=list)
@pytest.mark.parametrize("part", FAULTS)
def test_an_error_inside_fxsplit_means_running_eagerly(part, options, monkeypatch):
    for target in FAULTS[part]:
        monkeypatch.setattr(target, failing(KeyError("a bug")))
    with pytest.warns(UserWarning, match="inside fxsplit, KeyError"):
        model, reference = balanced(Counting(), microbatches=2, **options)
        assert_same_step(model, reference, torch.randn(4, 8))
    assert (model.calls, report(model)["mode"], devices_of(model)) == (1, "eager", set(TWO))
    assert "a bug" in str(fxsplit.explain(model))
    assert report(pickle.loads(pickle.dumps(model)))["stages"] == report(model)["stages"]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(4, 5))


def test_the_devices_error_surfaces_and_so_does_any_in_graph_mode(monkeypatch):
    monkeypatch.setattr(CAPTURE[0], failing(torch.AcceleratorError("device-side assert")))
    with pytest.raises(torch.AcceleratorError):
        balanced(Counting())[0](torch.randn(4, 8))
    monkeypatch.setattr(CAPTURE[0], failing(KeyError("a bug")))
    with pytest.raises(fxsplit.FxsplitError, match="a bug"):
        balanced(Counting(), mode="graph")[0](torch.randn(4, 8))


WATCHED = tuple(
    str(Path(fxsplit.__file__).parent / name)
    for name in ("frontend", "residency", "runtime/eager", "integrations", "interrupts")
)


def interrupted(action, stride):
    """Run ``action`` again and again, with Ctrl-C at every ``stride``-th line of fxsplit's front end."""
    for stop in itertools.count(0, stride):
        lines = itertools.count()

        def trace(frame, event, _, stop=stop, lines=lines):
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            # An error in a weak reference's callback would only be printed.
            return trace if frame.f_code.co_filename.startswith(WATCHED) and frame.f_code.co_name[0] != "<" else None

        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            action()
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
        yield


def process_state():
    return (
        private.function_mode_depth(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.accelerator.current_device_index(),
        dict(vars(private.CheckpointFrame)),
        dict(vars(private.CustomFunctionNode)),
    )


class Mixed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=False) + self[2](x)


def test_ctrl_c_in_an_eager_call_leaves_nothing_on():
    layers = (nn.Linear(8, 8) for _ in range(3))
    model, reference = split(Mixed(*layers), [*TWO, "cpu"], split_at=[1, 2], mode="eager")
    x = torch.randn(4, 8)
    with torch.autocast("sim", torch.bfloat16):
        model(x)
        before = process_state()
        assert sum(process_state() == before or pytest.fail("left on") for _ in interrupted(lambda: model(x), 3)) > 100
    # Another thread would hang on a lock that was left held.
    thread = threading.Thread(target=model, args=(x,), daemon=True)
    thread.start(), thread.join(60)
    assert not thread.is_alive()
    assert_same_step(model, reference, x)


def test_ctrl_c_leaves_a_model_either_split_or_whole():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    model(x).sum().backward(), optimizer.step()
    reference, plan = copy.deepcopy(model), fxsplit.plan(model, devices=TWO, split_at=[1], example_args=(x,))
    attributes = [set(vars(module)) for module in model.modules()]

    def there_and_back():
        fxsplit.restore(fxsplit.compile(model, plan=plan), "cpu")

    for _ in interrupted(there_and_back, 23):
        is_whole = [set(vars(module)) for module in model.modules()] == attributes
        assert devices_of(model) in ([{"cpu"}] if is_whole else [{"cpu"}, set(TWO)])
        for each in model.parameters():
            assert each.device == each.grad.device == optimizer.state[each]["momentum_buffer"].device
        if not is_whole:
            fxsplit.restore(model, "cpu")
        assert_close(model(x), reference(x))


def small_t5():
    size = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**size, decoder_start_token_id=0)).eval()


def test_ctrl_c_in_generate_leaves_no_patch():
    model, reference = balanced(small_t5())
    prompt = torch.randint(3, 32, (1, 4))
    model.generate(prompt, max_new_tokens=1)
    attributes = [set(vars(module)) for module in model.modules()]
    for _ in interrupted(lambda: model.generate(prompt, max_new_tokens=1), 499):
        assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model.generate(prompt, max_new_tokens=3), reference.generate(prompt, max_new_tokens=3))


@pytest.mark.parametrize("how", ["forward", "generate"])
def test_first_calls_from_several_threads(how):
    prompts = [torch.randint(3, 32, (2, 3 + length)) for length in range(3)]

    def serve(model):
        answers, gate = {}, threading.Barrier(len(prompts))

        def answer(index, prompt):
            gate.wait()
            if how == "generate":
                answers[index] = model.generate(prompt, max_new_tokens=4)
            else:
                answers[index] = model(prompt, decoder_input_ids=prompt, use_cache=False).logits

        threads = [threading.Thread(target=answer, args=pair, daemon=True) for pair in enumerate(prompts)]
        [thread.start() for thread in threads], [thread.join(120) for thread in threads]
        return [answers[index] for index in range(len(prompts))]

    model, reference = balanced(small_t5())
    for got, want in zip(serve(model), serve(reference), strict=True):
        assert_close(got, want)
