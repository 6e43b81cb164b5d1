"""Ordinary Python around the ops. Each story is told unsplit and then split, and must end the same."""

import contextlib
import dataclasses
import datetime
import functools
import io
import logging
import os
import queue
import random
import sys
import textwrap
import threading
import types
import warnings
from random import random as draw
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fxsplit
from tests import zoo
from tests.support import WORKERS, assert_close, report

pytestmark = pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
STORIES = {}


class Around(nn.Module):
    """Two layers, with ``middle(self, h, *rest)`` between them."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle

    def forward(self, x, *rest):
        return self.b(self.middle(self, self.a(x), *rest))


def story(mode, **options):
    """``mode`` is how the story's last call must run."""
    return lambda function: STORIES.setdefault(function.__name__, (function, mode, options))[0]


# ---- writes ----------------------------------------------------------------------------------------


@story("graph")
def a_stored_size_follows_each_call_and_leaves_the_rest_alone(wrap):
    def remember(self, h):
        self.rows, self.shape = h.shape[0], h.shape
        return h

    model, seen = wrap(Around(remember)), []
    for rows in range(2, 30):
        model.epoch = rows
        model.train(rows < 5)(torch.ones(rows, 8))
        seen.append((model.rows, model.shape, type(model.shape), model.epoch, model.training))
    return seen


@story("graph")
def writes_that_change_nothing_at_first(wrap):
    def reset(self, h):
        self.cache = self.notes.cache = self.table["cache"] = None
        self.log.clear()
        return h

    model = Around(reset)
    model.cache, model.notes, model.table, model.log = None, types.SimpleNamespace(cache=None), {"cache": None}, []
    wrap(model)(X)
    model.cache = model.notes.cache = model.table["cache"] = "stale"
    model.log.append("stale")
    model(X)
    return model.cache, model.notes, model.table, model.log


@story("graph")
def a_write_that_bypasses_the_module(wrap):
    def reset(self, h):
        vars(self)["cache"] = None
        return h

    model = wrap(Around(reset))
    model(X)
    model.cache = "stale"
    model(X), model(X)
    return model.cache


@story("eager")
def a_tensor_left_in_a_new_global(wrap):
    def stash(self, h):
        global FEATURES
        FEATURES = h
        return h

    globals().pop("FEATURES", None)
    model = wrap(Around(stash))
    model(X), model(X + 1)
    return FEATURES


@story("graph")
def a_buffer_updated_by_an_operator(wrap):
    def count(self, h):
        self.calls += 1
        return h * self.calls

    model = Around(count)
    model.register_buffer("calls", torch.zeros(()))
    return torch.stack([wrapped(X) for wrapped in [wrap(model)] * 3])


@story("eager")
def an_attribute_of_an_input(wrap):
    def tag(self, h, other):
        other.seen = True
        return h

    other = X.clone()
    wrap(Around(tag))(X, other)
    return other.seen


@story("eager")
def an_array_changed_through_a_tensor(wrap):
    array = np.zeros(8, np.float32)
    model = wrap(Around(lambda _, h: h + torch.from_numpy(array).add_(1)))
    model(X), model(X)
    return array.tolist()


@story("eager")
def a_queue_gets_only_real_tensors(wrap):
    outbox = queue.Queue()
    model = wrap(Around(lambda _, h: outbox.put(h) or h))
    model(X), model(X)
    return [type(outbox.get()) for _ in range(outbox.qsize())]


@story("graph")
def warnings_come_at_each_call(wrap):
    model = wrap(Around(lambda _, h: warnings.warn("mine", FutureWarning, stacklevel=2) or h))
    with warnings.catch_warnings(record=True, action="always") as seen:
        model(X), model(X), model(X)
    return [(each.category, each.filename, each.lineno) for each in seen if str(each.message) == "mine"]


@story("eager")
def output_by_any_route(wrap):
    def noisy(self, h):
        print("a", end="")
        sys.stdout.write("b")
        return h

    model = wrap(Around(noisy))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        model(X), model(X)
    return out.getvalue()


@story("eager")
def a_logger_that_is_turned_on_later(wrap):
    logger, handler = logging.getLogger("story"), logging.StreamHandler(io.StringIO())
    logger.setLevel("INFO"), logger.addHandler(handler)
    model = wrap(Around(lambda _, h: logging.getLogger("story").debug("called") or h))
    model(X)
    logger.setLevel("DEBUG")
    model(X), model(X)
    logger.removeHandler(handler)
    return handler.stream.getvalue()


def library(source):
    """The globals of a file that passes for part of a trusted package."""
    exec("import functools, types\n" + textwrap.dedent(source), names := {"__name__": "einops.story"})
    return names


@story("eager")
def a_counter_deep_in_a_library(wrap):
    deep = library("""
        STATE = types.SimpleNamespace(levels=[[[[[[{"calls": 0}]]]]]])
        def count():
            STATE.levels[0][0][0][0][0][0]["calls"] += 1
            return STATE.levels[0][0][0][0][0][0]["calls"]
    """)
    model = wrap(Around(lambda _, h, count=deep["count"]: h * count()))
    return torch.stack([model(X) for _ in range(5)])


@story("graph")
def a_library_caches_a_tensor_behind_a_table_of_classes(wrap):
    deep = library("""
        import torch
        class Ramp:
            @staticmethod
            @functools.cache
            def of(width):
                return torch.arange(width)
        KINDS = {"ramp": Ramp}
        def ramp(width):
            return KINDS["ramp"].of(width)
    """)
    model = wrap(Around(lambda _, h, ramp=deep["ramp"]: h * ramp(8)))
    return torch.stack([model(X) for _ in range(3)]) * (type(deep["ramp"](8)) is torch.Tensor)


@story("graph")
def a_closure_that_a_library_made_remembers_an_earlier_call(wrap):
    deep = library("""
        def remembering():
            state = types.SimpleNamespace(first=None)
            def middle(_, h):
                if state.first is None:
                    state.first = True
                    return h
                state.last = h.detach()
                return h * 2
            return middle
    """)
    model = wrap(Around(deep["remembering"]()))
    return torch.stack([model(X) for _ in range(5)])


@story("eager")
def a_result_that_only_looks_constant(wrap):
    class Label(str):
        pass

    class Labelled(Around):
        def forward(self, x):
            (label := Label("cat")).scores = super().forward(x)
            return label

    return wrap(Labelled(lambda _, h: h))(X).scores


@story("graph")
def a_call_that_raises_makes_only_its_earlier_writes(wrap):
    def factor(self, h, matrix):
        self.before = h.shape[0]
        h = h @ torch.linalg.cholesky(matrix)
        self.after = h.shape[0]
        return h

    model = wrap(Around(factor))
    model(X, torch.eye(8))
    with pytest.raises(torch.linalg.LinAlgError):
        model(X[:2], -torch.eye(8))
    return model.before, model.after


# ---- reads -----------------------------------------------------------------------------------------


def after_a_change(wrap, middle, change):
    change(1.0)
    model = wrap(Around(middle))
    model(X), model(X)
    change(3.0)
    try:
        return model(X)
    finally:
        change(1.0)


@story("graph", split_at=["model.layers.1"])
def functions_in_a_librarys_registry(wrap):
    def steered(steering, *args, **kwargs):
        out, weights = sdpa_attention_forward(*args, **kwargs)
        return out * steering["scale"], weights

    steering, results = {"scale": 1.0}, []
    transformers.AttentionInterface.register("steered", functools.partial(steered, steering))
    torch.manual_seed(0)
    model, ids = zoo.llama(), zoo.labelled(4, 0)[1]["input_ids"]
    model.config._attn_implementation = "steered"
    results.append(wrap(model)(ids).logits)
    steering["scale"] = 0.0
    results.append(model(ids).logits)
    transformers.AttentionInterface.register("steered", functools.partial(steered, {"scale": 9.0}))
    return torch.stack([*results, model(ids).logits])


@story("graph")
def a_function_of_torch_that_is_replaced(wrap):
    gelu = F.gelu
    return after_a_change(
        wrap, lambda _, h: nn.GELU()(h), lambda value: setattr(F, "gelu", gelu if value == 1 else lambda h, **_: h * 3)
    )


def patched_later(owner, name, middle):
    def tell(wrap):
        model, original = wrap(Around(middle)), getattr(owner, name)
        model(X)
        with mock.patch.object(owner, name, lambda h, **kwargs: original(h, **kwargs) * 3):
            return model(X)

    return tell


STORIES["a method of tensors is replaced"] = patched_later(torch.Tensor, "tanh", lambda _, h: h.tanh()), "graph", {}
STORIES["a function of F is wrapped"] = patched_later(F, "silu", lambda _, h: F.silu(h)), "graph", {}
STORIES["an op behind F is replaced"] = patched_later(torch, "relu", lambda _, h: F.relu(h)), "graph", {}


@story("graph")
def equal_arguments_with_other_attributes(wrap):
    class Unit(str):
        pass

    model, units = wrap(Around(lambda _, h, unit: h * unit.scale)), [Unit("m"), Unit("m")]
    units[0].scale, units[1].scale = 1.0, 3.0
    return torch.stack([model(X, unit) for unit in units])


@story("graph")
def a_function_that_a_notebook_reloads(wrap):
    def middle(_, h):
        return h

    def reload(scale):
        middle.__code__ = ((lambda _, h: h * 3) if scale > 1 else (lambda _, h: h)).__code__

    return after_a_change(wrap, middle, reload)


@story("graph")
def a_setting_of_torch(wrap):
    return after_a_change(
        wrap,
        lambda _, h: h * (3 if torch.backends.cudnn.benchmark else 1),
        lambda value: setattr(torch.backends.cudnn, "benchmark", value > 1),
    )


@story("graph")
def an_environment_variable(wrap):
    return after_a_change(
        wrap, lambda _, h: h * float(os.getenv("STORY_SCALE")), lambda value: os.environ.update(STORY_SCALE=str(value))
    )


@story("graph")
def a_settings_object_behind_a_cache(wrap):
    settings = functools.lru_cache(lambda: types.SimpleNamespace(scale=1.0))
    model = wrap(Around(lambda _, h: h * settings().scale))
    model(X), model(X)
    settings().scale = 3.0
    changed = model(X)
    settings.cache_clear()
    return changed + model(X)


@story("graph")
def a_thread_local_setting(wrap):
    local, results = threading.local(), []
    model = wrap(Around(lambda _, h: h * getattr(local, "scale", 1.0)))
    local.scale = 3.0
    results.append(model(X))
    thread = threading.Thread(target=lambda: results.append(model(X)))
    thread.start(), thread.join()
    return torch.stack(results)


@story("graph")
def an_overload_that_is_registered_later(wrap):
    scale = functools.singledispatch(lambda h: h)
    model = wrap(Around(lambda _, h: scale(h)))
    model(X)
    scale.register(torch.Tensor, lambda h: h * 3)
    return model(X)


@story("graph")
def a_module_that_forward_imports(wrap, tmp_path):
    def middle(_, h):
        from story_tables import TABLE

        return h * TABLE

    (tmp_path / "story_tables.py").write_text("import torch\nTABLE = torch.arange(8.0)")
    sys.modules.pop("story_tables", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        model = wrap(Around(middle))
        first = model(X)
        sys.modules["story_tables"].TABLE = 3.0
        return first + model(X)


@story("eager")
def globals_by_a_computed_name(wrap):
    return after_a_change(wrap, lambda _, h: h * globals()["SCALE"], lambda value: globals().update(SCALE=value))


def draws_by(function, seed):
    def tell(wrap):
        model = wrap(Around(lambda _, h: h * function()))
        seed(0)
        return torch.stack([model(X) for _ in range(3)])

    return tell


for route, (function, seed) in {
    "an imported name": (lambda: draw(), random.seed),
    "map": (lambda: sum(map(random.uniform, [0], [1])), random.seed),
    "a partial": (functools.partial(np.random.rand), np.random.seed),
}.items():
    STORIES[f"random numbers by {route}"] = draws_by(function, seed), "eager", {}


@story("eager")
def the_date(wrap):
    return wrap(Around(lambda _, h: h * (datetime.datetime.now().year > 0)))(X)


@story("graph")
def plain_python_keeps_the_graph(wrap):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        scale: float

    def middle(self, h):
        assert h.dim() == 2, f"got {type(h)}"
        try:
            gain = self.gain * h
        except AttributeError:
            gain = h
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.profiler.record_function("middle"):
            offset = h.sign() if type(h) is not tuple and torch.cuda.is_available() in (True, False) else 0
        pair = Pair(gain, float(np.sqrt(np.prod(h.shape[1:]))))
        return (
            sum(each for each in sorted([pair.left, offset], key=torch.numel)) / pair.scale * len(type(self).__name__)
        )

    return wrap(Around(middle))(X)


# ---- where a trace could take another path than a real call ----------------------------------------


@story("eager")
def the_exact_type_of_a_tensor(wrap):
    return wrap(Around(lambda _, h, mask: h * {torch.Tensor: mask}.get(mask.__class__, 1)))(X, X)


@story("graph")
def a_conversion_returns_the_same_parameter(wrap):
    return wrap(Around(lambda self, h: h * (2 if self.a.weight.to(h.dtype) is self.a.weight else 3)))(X)


@story("eager")
def an_input_that_the_model_also_holds(wrap):
    model = Around(lambda self, h, other: h * (2 if other is self.usual else 3))
    model.usual = X.clone()
    return wrap(model)(X, X.clone()) + 2 * model(X, model.usual)


@story("graph")
def an_input_that_is_a_parameter_or_has_attributes(wrap):
    model = wrap(Around(lambda _, h, other: h * isinstance(other, nn.Parameter) + getattr(other, "_gain", 1)))
    tagged = X.clone()
    tagged._gain = 5
    return torch.stack([model(X, other) for other in (X.clone().requires_grad_(), nn.Parameter(X), X.clone(), tagged)])


@story("eager")
def the_layout_of_an_input(wrap):
    return wrap(Around(lambda _, h, other: h * other.stride(0) * (1 + other.is_contiguous())))(X, X[:, :4])


def asks_where(middle):
    def tell(wrap):
        return wrap(Around(middle).to("sim:0"))(X.to("sim:0"))

    return tell


for route, middle in {
    "an activation": lambda self, h: (h := self.b(h)) * (2 if h.is_cpu else 3),
    "a copy on the host": lambda _, h: h * (2 if (h.cpu() + 1).is_cpu else 3),
}.items():
    STORIES[f"the device of {route}"] = asks_where(middle), "graph", {"devices": ["sim:0", "cpu"]}


def over_lengths(middle):
    def tell(wrap):
        model = wrap(Around(middle))
        return [model(torch.ones(4, length, 8)) for length in (5, 6, 7, 9)][-1]

    return tell


for route, middle in {
    "text": lambda _, h: h * {"9": 5.0}.get(f"{h.shape[1]}", 1.0),
    "a key": lambda _, h: h * {9: 5.0}.get(h.shape[1], 1.0),
    "an int": lambda _, h: h * (5.0 if isinstance(h.shape[1], int) and h.shape[1] > 8 else 1.0),
    "an object": lambda _, h, nine=9: h * (5.0 if h.shape[1] is nine else 1.0),
}.items():
    STORIES[f"a size as {route}"] = over_lengths(middle), "graph", {}


def retries(factor):
    def tell(wrap):
        model = wrap(Around(lambda _, h, matrix: h @ factor(matrix)))
        model(X, torch.eye(8))
        return model(X, -torch.eye(8))

    return tell


def with_try(matrix):
    try:
        with torch.no_grad():
            return torch.linalg.cholesky(matrix)
    except KeyError:
        raise
    except torch.linalg.LinAlgError:
        return matrix


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


class Forgiving(contextlib.AbstractContextManager):
    def __exit__(self, kind, error, traceback):
        return kind is torch.linalg.LinAlgError


def within(manager, matrix):
    with manager():
        return torch.linalg.cholesky(matrix)
    return matrix


for route, factor in {
    "try": with_try,
    "suppress": functools.partial(within, lambda: contextlib.suppress(RuntimeError)),
    "a generator": functools.partial(within, forgiving),
    "__exit__": functools.partial(within, Forgiving),
}.items():
    STORIES[f"an op that fails on its values in {route}"] = retries(factor), "eager", {}


def encodes(padding):
    def tell(wrap):
        model = Around(lambda self, h, padding: self.encoder(h, src_key_padding_mask=padding))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))
        nn.init.normal_(model.encoder.norm.bias)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return wrap(model.eval())(torch.randn(4, 5, 8), padding).mean(1)

    return tell


for mode in ("graph", "eager"):
    padding = torch.arange(5) >= torch.tensor([[3], [5], [5], [4]])
    options = {"mode": mode, "devices": ["cpu", "sim:0"], "split_at": ["encoder.layers.1.linear1"]}
    STORIES[f"an encoder's padding, {mode}"] = encodes(padding), mode, options
    STORIES[f"an encoder's padding in front, {mode}"] = encodes(padding.flip(1)), mode, options


@story("eager")
def an_attention_backend_chosen_in_forward(wrap):
    def attend(_, h):
        with sdpa_kernel(SDPBackend.MATH):  # The one with a second derivative.
            return F.scaled_dot_product_attention(*[h.view(4, 1, 2, 4)] * 3).reshape(4, 8)

    model, x = wrap(Around(attend)), X.clone().requires_grad_()
    torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
    return model.a.weight.grad


@story("eager")
def gradients_left_off(wrap):
    with torch.enable_grad():
        wrap(Around(lambda _, h: torch.set_grad_enabled(False) and h))(X)
        return torch.is_grad_enabled()


@story("eager")
def inference_mode(wrap):
    model = wrap(Around(lambda _, h: h * (3 if torch.is_inference_mode_enabled() else 1)))
    with torch.no_grad():
        first = model(X)
    with torch.inference_mode():
        return first + 2 * model(X)


@story("eager")
def a_function_mode_around_the_call(wrap):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 2 if func is F.linear else result

    model = wrap(Around(lambda _, h: h))
    model(X)
    with Doubling():
        return model(X)


@story("graph")
def cached_parametrizations(wrap):
    model = Around(lambda _, h: h)
    parametrizations.weight_norm(model.b)
    wrap(model)(X)
    with parametrize.cached():
        cached = model(X) + model(torch.ones(6, 8)).sum()
    return cached + model(X)


@story("graph")
def many_updates_in_place(wrap):
    def integrate(_, h):
        step = h * 0.001
        for _ in range(1100):
            h += step
        return h.pow_(2)

    return wrap(Around(integrate))(X)


@pytest.mark.parametrize("name", STORIES)
def test_a_story_ends_the_same(name, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Importing Lightning sets it.
    tell, mode, options = STORIES[name]
    tell = functools.partial(tell, tmp_path=tmp_path) if "tmp_path" in tell.__code__.co_varnames else tell
    options, models = {"devices": WORKERS, "split_at": ["b"], "microbatches": 2} | options, []
    want = tell(lambda model: model)
    got = tell(lambda model: models.append(model) or fxsplit.compile(model, **options))
    if torch.is_tensor(want):
        assert type(got) is torch.Tensor
        assert_close(got, want)
    else:
        assert got == want
    assert report(models[0])["mode"] == mode, report(models[0])["reasons"]
