"""Writes small models that read and write Python state by many routes, and changes that state between their calls."""

import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxsplit
from fxsplit.capture import program_cache
from tests.support import WORKERS, assert_close

pytestmark = [
    pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly"),
    pytest.mark.filterwarnings("error:The model depends on something that fxsplit cannot watch"),
]

SOURCE = """
import collections, contextvars, dataclasses, enum, functools, logging, sys, threading, types
import numpy as np
from torch import nn

@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0

class Text(str): pass
class Count(int): pass
class Row(tuple): pass
class Grid(np.ndarray): pass

class Color(enum.Enum):
    RED = 1

class Base(nn.Module):
    __slots__ = ("slot",)
    inherited = 1.0

    @property
    def computed(self):
        return self.hidden

    @computed.setter
    def computed(self, value):
        self.hidden = value

def make_cell(value=1.0):
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put

def with_default(box=[1.0]):
    return box

VALUE, TABLE, ITEMS, QUEUE, ARRAY = 1.0, {{"nested": {{"key": 1.0}}}}, [1.0], collections.deque([1.0]), np.ones(2)
SLOTTED, LOCAL, VARIABLE = Slotted(), threading.local(), contextvars.ContextVar("value", default=1.0)
get_cell, put_cell = make_cell()
memoized = functools.cache(lambda: types.SimpleNamespace(value=1.0))
bound = functools.partial(dict.get, TABLE, "bound", 1.0)
settings = sys.modules["random_python_settings"]
TEXT, COUNT, ROW, GRID, LOGGER = Text("a"), Count(1), Row(), np.ones(1).view(Grid), logging.getLogger("random_python")
for holder in (settings, LOCAL, with_default, TEXT, COUNT, ROW, GRID, LOGGER, memoized, bound):
    holder.value = 1.0
Color.RED.value_ = 1.0

def same(thing):
    return thing

def imported():
    import random_python_settings
    return random_python_settings

class Model(Base):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.value, self.hidden, self.a.value, self.a.weight.value = 1.0, 1.0, 1.0, 1.0
        self.notes, self.items = types.SimpleNamespace(value=1.0), [1.0]
        self.slot, self.a.weight._notes = 1.0, [1.0]

    def forward(self, x):
        global VALUE
        h = self.a(x)
{body}
        return self.b(h)

    def assign(self, place, value):
        global VALUE
{assignments}

    def state(self):
        return [{reads}]
"""

ASSIGNABLE = [
    *("self.value", "self.a.value", "self.a.weight.value", "self.notes.value", "self.items[0]", "self.computed"),
    *("Model.shared", "type(self).shared", "Base.inherited", "vars(self)['value']", "self.__dict__['hidden']"),
    *("VALUE", "TABLE['nested']['key']", "ITEMS[-1]", "QUEUE[0]", "ARRAY[1]", "SLOTTED.value", "LOCAL.value"),
    *("settings.value", "same(settings).value", "imported().value", "globals()['VALUE']", "memoized().value"),
    *("with_default()[0]", "with_default.value", "memoized.value", "bound.value", "self.slot"),
    *("TEXT.value", "COUNT.value", "ROW.value", "GRID.value", "LOGGER.value", "Color(1).value_"),
    "self.a.weight._notes[0]",
]
#: How to read each place, and how to write it. Some are two routes to one value.
PLACES = [
    *((place, f"{place} = {{}}") for place in ASSIGNABLE),
    ("self.shared", "self.shared = {}"),
    ("super().inherited", "setattr(Base, 'inherited', {})"),
    ("getattr(self, 'ne' + 'w'.lower(), 1.0)", "setattr(self, 'new', {})"),
    ("self.value", "object.__setattr__(self, 'value', {})"),
    ("get_cell()", "put_cell({})"),
    ("VARIABLE.get()", "VARIABLE.set({})"),
    ("bound()", "TABLE.update(bound={})"),
    ("len(ITEMS)", "ITEMS.append({})"),
    ("sum(QUEUE)", "QUEUE.appendleft({}); QUEUE.pop()"),
]


@st.composite
def programs(draw):
    places = draw(st.lists(st.sampled_from(PLACES), min_size=2, max_size=4))
    reads, writes = (st.sampled_from(each) for each in zip(*places, strict=True))
    values = st.sampled_from(["1.0", "2.0", "x.shape[0]", "x.shape[0] / 2"]) | reads.map("{} % 3 + 1".format)
    writing = st.builds(str.format, writes, values)
    statements = st.one_of(
        reads.map("h = h * float({}) / 2".format),
        reads.map("h = h.tanh() if {} > 1 else h + 1".format),
        writing,
        st.builds("if {} > 1: {}".format, reads, writing),
    )
    change = st.tuples(st.integers(0, len(places) - 1), st.sampled_from([1.0, 2.0, 3.0]))
    calls = st.tuples(st.lists(change, max_size=2), st.sampled_from([2, 4, 5]))
    source = SOURCE.format(
        body="\n".join(f"        {line}" for line in draw(st.lists(statements, min_size=1, max_size=4))),
        assignments="\n".join(
            f"        if place == {n}: {write.format('value')}" for n, (_, write) in enumerate(places)
        ),
        reads=", ".join(read for read, _ in places),
    )
    return source, draw(st.lists(calls, min_size=4, max_size=6))


def run(source, calls, wrap):
    """Each call's result, and the state after it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("random_python_settings", "random_python_model"):
            patch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source, vars(module))
        torch.manual_seed(0)
        model, seen = wrap(module.Model()), []
        for changes, rows in calls:
            for change in changes:
                model.assign(*change)
            seen.append((model(torch.ones(rows, 4)), model.state()))
    return seen


@pytest.fixture(scope="module")
def plan():
    model = torch.nn.Sequential()
    model.a, model.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    return fxsplit.plan(model, devices=WORKERS, split_at=["b"], microbatches=2, example_args=(torch.ones(4, 4),))


def reads_and_writes(read, write):
    """A program that is sure to show a missed read of one place, and a missed write to it."""
    body = f"        h = h * float({read})\n        if x.shape[0] == 5: {write.format('3.0')}"
    source = SOURCE.format(body=body, assignments=f"        {write.format('value')}", reads=read)
    return source, [([], 4), ([(0, 2.0)], 4), ([], 5)]


@pytest.mark.parametrize("place", PLACES, ids=[read for read, _ in PLACES])
def test_no_route_to_a_value_goes_unseen(plan, place):
    assert_same_run(plan, reads_and_writes(*place))


@settings(max_examples=40)
@given(programs())
def test_results_and_state_are_the_unsplit_models_and_no_second_trace_differs(plan, program):
    assert_same_run(plan, program)


def assert_same_run(plan, program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program_cache, "RECHECK_CALLS", 0)
        patch.setattr(program_cache, "RECHECK_PATIENCE", 0)
        got = run(*program, lambda model: fxsplit.compile(model, plan=plan))
    for (ours, our_state), (theirs, their_state) in zip(got, run(*program, lambda model: model), strict=True):
        assert_close(ours, theirs)
        assert our_state == their_state
