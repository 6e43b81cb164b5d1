"""Random causal and non-causal models, divided at random tokens and layers, against the unsplit ones."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from cost_models.schedule import StageCost
from fxsplit.backends.local import HOST
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import capture
from fxsplit.devices import CPU
from fxsplit.lower.outer_graph import Target, lower
from fxsplit.lower.partition import Place
from fxsplit.passes.batching import find_batching, with_tokens
from fxsplit.passes.regions import checkpoint_regions
from fxsplit.runtime.batch import Batch
from tests.support import assert_close, assert_same_state, loss_of

N = 8  # The length equals the width, and the batch the number of heads, so that a rule which confuses two still runs.
HEADS = 2
LOWEST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def back(x):
    """How far each key lies before each query."""
    positions = torch.arange(x.shape[-2], device=x.device)
    return positions[:, None] - positions


def scores(q, k):
    return q @ k.mT / 2


def ones(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device)


def additive(sees, lowered=LOWEST):
    return torch.zeros(sees.shape, device=sees.device).masked_fill(~sees, lowered)


def grouped(x):
    return x[:, :1, None].expand(-1, 1, HEADS, -1, -1).reshape(x.shape)


def by_einsum(q, k, v, given):
    weights = torch.einsum("bhqd,bhkd->bhqk", q, k).tanh().masked_fill(back(q) < 0, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, v).transpose(1, 2)


def with_sink(q, k, v, weights=slice(None, -1), mask=None):
    masked = scores(q, k) + additive(back(q) >= 0 if mask is None else mask)
    return torch.cat([masked, q[..., :1]], -1).softmax(-1)[..., weights] @ v


# Each takes queries, keys, values and the caller's mask of which token sees which.
CAUSAL = {
    "flag": lambda q, k, v, given: sdpa(q, k, v, is_causal=True),
    "one tensor": lambda q, k, v, given: sdpa(q, q, q, is_causal=True, scale=0.3),
    "grouped": lambda q, k, v, given: sdpa(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
    "repeated heads": lambda q, k, v, given: sdpa(q, grouped(k), grouped(v), is_causal=True),
    "frozen keys": lambda q, k, v, given: sdpa(q, k.detach(), v, is_causal=True),
    "triangle": lambda q, k, v, given: sdpa(q, k, v, ones(q).tril()),
    "window": lambda q, k, v, given: sdpa(q, k, v, (back(q) >= 0) & (back(q) < 3)),
    "padding": lambda q, k, v, given: sdpa(q, k, v, (back(q) >= 0) & given[..., -1:, :]),
    "biased": lambda q, k, v, given: sdpa(q, k, v, (-0.1 * back(q)).masked_fill(back(q) < 0, -torch.inf)),
    "added": lambda q, k, v, given: (scores(q, k) + additive(back(q) >= 0)).softmax(-1) @ v,
    "filled": lambda q, k, v, given: scores(q, k).masked_fill(ones(q).triu(1), LOWEST).softmax(-1) @ v,
    "chosen": lambda q, k, v, given: torch.where(ones(q).tril(), scores(q, k), LOWEST).softmax(-1) @ v,
    "filled with -1e9": lambda q, k, v, given: scores(q, k).masked_fill(ones(q).tril() == 0, -1e9).softmax(-1) @ v,
    "einsum": by_einsum,
    "sink": lambda q, k, v, given: with_sink(q, k, v),
}
BY_VALUE = {
    "given": lambda q, k, v, given: sdpa(q, k, v, given),
    "given, added": lambda q, k, v, given: sdpa(q, k, v, additive(given)),
    "given, written out": lambda q, k, v, given: (scores(q, k) + additive(given)).softmax(-1) @ v,
    "given, with -1e9": lambda q, k, v, given: (scores(q, k) + (1 - given.float()) * -1e9).softmax(-1) @ v,
    "given, with a sink": lambda q, k, v, given: with_sink(q, k, v, mask=given),
    "padding filled last": lambda q, k, v, given: (
        scores(q, k).masked_fill(back(q) < 0, -torch.inf).masked_fill(~given[..., -1:, :], LOWEST).softmax(-1) @ v
    ),
    "a query sees nothing": lambda q, k, v, given: (
        scores(q, k).masked_fill(~((back(q) >= 0) & given[..., -1:, :]), LOWEST).softmax(-1) @ v
    ),
}
AHEAD = {
    "bidirectional": lambda q, k, v, given: sdpa(q, k, v),
    "one ahead": lambda q, k, v, given: sdpa(q, k, v, ones(q).tril(1)),
    "anticausal": lambda q, k, v, given: sdpa(q, k, v, ones(q).tril().mT),
    "prefix": lambda q, k, v, given: sdpa(q, k, v, (back(q) >= 0) | (back(q)[-1:] > N - 4)),
    "blocks": lambda q, k, v, given: sdpa(q, k, v, back(q)[:, :1] // 3 >= back(q)[:, :1].mT // 3),
    "weak mask": lambda q, k, v, given: (scores(q, k) + additive(back(q) >= 0, -3.0)).softmax(-1) @ v,
    "mask that scores outweigh": lambda q, k, v, given: (
        (1e6 * scores(q, k) + additive(back(q) >= 0, -1e4)).softmax(-1) @ v
    ),
    "logarithm": lambda q, k, v, given: (
        scores(q.exp(), k.exp()).log().masked_fill(back(q) < 0, -torch.inf).softmax(-1) @ v
    ),
    "mask overwritten": lambda q, k, v, given: (
        scores(q, k).masked_fill(back(q) < 0, -torch.inf).masked_fill(back(q)[-1] == 0, 0.0).softmax(-1) @ v
    ),
    "mask of ones": lambda q, k, v, given: sdpa(q, k, v, ones(q).tril().float()),
    "mask scaled away": lambda q, k, v, given: ((scores(q, k) + additive(back(q) >= 0, -1e4)) / 1e4).softmax(-1) @ v,
    "mask negated": lambda q, k, v, given: (scores(q, k) - additive(back(q) >= 0, -1e4)).softmax(-1) @ v,
    "mask after softmax": lambda q, k, v, given: (scores(q, k).softmax(-1) * ones(q).tril()) @ v,
    "over queries": lambda q, k, v, given: (scores(q, k) + additive(back(q) >= 0)).softmax(-2) @ v,
    "weights turned": lambda q, k, v, given: (scores(q, k) + additive(back(q) >= 0)).softmax(-1).mT @ v,
    "weights last": lambda q, k, v, given: (v.mT @ (scores(q, k) + additive(back(q) >= 0)).softmax(-1)).mT,
    "weights shifted": lambda q, k, v, given: ((scores(q, k) + additive(back(q) >= 0)).softmax(-1) + 0.1) @ v,
    "scores read": lambda q, k, v, given: (
        ((raw := scores(q, k)) + additive(back(q) >= 0)).softmax(-1) @ v + raw.mean(-1, keepdim=True)
    ),
    "sink kept": lambda q, k, v, given: with_sink(q, k, v, slice(1, None)),
    "sink, one ahead": lambda q, k, v, given: with_sink(q, k, v, mask=back(q) >= -1),
    "keys reversed": lambda q, k, v, given: sdpa(q, k.flip(-2), v, is_causal=True),
    "over the width": lambda q, k, v, given: sdpa(q.mT, k.mT, v.mT, is_causal=True).mT,
    "mean": lambda q, k, v, given: q + k.mean(-2, keepdim=True) * v,
    "rolled": lambda q, k, v, given: q + k.roll(-1, -2) * v,
}
ALL = CAUSAL | BY_VALUE | AHEAD


class Layer(nn.Module):
    def __init__(self, kind, is_checkpointed=False):
        super().__init__()
        self.attend, self.is_checkpointed = ALL.get(kind, kind), is_checkpointed
        self.into, self.out = nn.Linear(N, 3 * N), nn.Linear(N, N)

    def forward(self, x, given):
        return checkpoint(self.run, x, given, use_reentrant=False) if self.is_checkpointed else self.run(x, given)

    def run(self, x, given):
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.into(x).chunk(3, -1))
        return x + self.out(self.attend(q, k, v, given).transpose(1, 2).flatten(2)).tanh()


class Stack(nn.ModuleList):
    def forward(self, x, given):
        for layer in self:
            x = layer(x, given)
        return x


def run_in_parts(model, given, cuts, stage_starts=()):
    """Check the result and the gradients. Return how many parts ran, and the share of the work that they pipelined."""
    reference, x = copy.deepcopy(model), torch.randn(len(given), N, N)
    program = capture(model, model.forward, Inputs.of((x, given), {}), CPU).program
    assert not program.fallback_reasons
    if (tokens := with_tokens(program, find_batching(program)).tokens) is None:
        return 1, 0.0
    regions, count = checkpoint_regions(program), len(program.ops)
    stages = [sum(start * count < index for start in stage_starts) for index in range(count)]
    # The results of one op stay with it.
    for index, node in enumerate(program.ops):
        stages[index] = stages[index] if node.name.split("_")[0] != "getitem" else stages[index - 1]
    places = {node: Place(stage, HOST, regions.get(node)) for node, stage in zip(program.ops, stages, strict=True)}
    batch = Batch(rows=tuple(end - start for start, end in itertools.pairwise([0, *sorted(cuts), N])))
    lowered = lower(program, Target(places, [CPU, CPU], CPU, [StageCost(0, 1.0, 1.0)]), tokens)
    (got,), want = lowered(batch, x, given, *program.tensors.values()), reference(x, given)
    assert_close(got, want, tolerance=1e-5)
    loss_of(got).backward()
    loss_of(want).backward()
    assert_same_state(model, reference)
    return batch.microbatches, tokens.share


def triangle(rows=HEADS):
    return torch.ones(rows, 1, N, N, dtype=torch.bool).tril()


@pytest.mark.parametrize("kind", CAUSAL | BY_VALUE)
def test_causal_attention_runs_in_parts(kind):
    assert run_in_parts(Stack([Layer(kind)]), triangle(), {1, 5}) == (3, 1.0)


@pytest.mark.parametrize("kind", AHEAD)
def test_attention_that_sees_later_tokens_runs_whole(kind):
    parts, share = run_in_parts(Stack([Layer(kind)]), triangle(), {1, 5})
    assert parts == 1 or share < 1


@pytest.mark.parametrize("kind", ["given", "given, added", "given, written out"])
def test_a_callers_mask_keeps_the_cuts_that_it_does_not_see_across(kind):
    given = triangle()
    given[1, 0, 2, 4] = True
    assert run_in_parts(Stack([Layer(kind)]), given, {2, 3, 4, 5})[0] == 3


@st.composite
def masks(draw):
    given = triangle(draw(st.integers(1, 3)))
    for query, key in draw(st.lists(st.tuples(*[st.integers(0, N - 1)] * 2), max_size=2)):
        given[-1, 0, query, key] ^= True
    given[0, ..., : draw(st.integers(0, 2))] = False
    return given


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([*CAUSAL, *BY_VALUE, *ALL]), st.booleans()), min_size=2, max_size=4),
    masks(),
    st.sets(st.integers(1, N - 1), min_size=1),
    st.lists(st.floats(0.1, 0.9), max_size=2),
)
def test_any_model_divided_anywhere_gives_the_unsplit_results(layers, given, cuts, stage_starts):
    _, share = run_in_parts(Stack(Layer(*each) for each in layers), given, cuts, stage_starts)
    assert share == 1 or not all(kind in CAUSAL for kind, _ in layers)


def assign(view, value):
    view[:] = value


# Each changes a mask of which token sees which, given a position and a value.
EDITS = [
    lambda mask, at, value: assign(mask[:, at:], value),
    lambda mask, at, value: assign(mask.mT[at], value),
    lambda mask, at, value: mask[:at, :at].fill_(value),
    lambda mask, at, value: mask.fill_(value),
    lambda mask, at, value: mask.view(-1)[at::5].fill_(value),
    lambda mask, at, value: mask.detach().unbind()[at].fill_(value),
    lambda mask, at, value: mask.diagonal(at).fill_(value),
    lambda mask, at, value: mask.fill_diagonal_(value),
    lambda mask, at, value: mask.masked_fill_(back(mask) >= -at, value),
    lambda mask, at, value: mask[None].tril_(at - 2),
    lambda mask, at, value: mask[:at].logical_not_(),
    lambda mask, at, value: mask.copy_(ones(mask).tril(at // 3)),
    lambda mask, at, value: torch.ge(back(mask), -at // 3, out=mask),
    lambda mask, at, value: mask.index_put_((torch.tensor([0, at]), torch.tensor([at, 7])), torch.tensor(value)),
    lambda mask, at, value: mask.scatter_(1, torch.full((N, 1), at), value),
]
STARTS = [
    lambda q: torch.zeros(N, N, dtype=torch.bool),
    lambda q: torch.full((N, N), False).mT.mT,
    lambda q: q.new_zeros(N * N, dtype=torch.bool).view(N, N),
    lambda q: ones(q).tril(),
    lambda q: back(q) >= 0,
    ones,
]
USES = [
    lambda q, k, v, sees: sdpa(q, k, v, sees),
    lambda q, k, v, sees: sdpa(q, k, v, torch.zeros_like(sees.mT, dtype=q.dtype).masked_fill_(~sees, LOWEST)),
    lambda q, k, v, sees: scores(q, k).masked_fill(~sees, LOWEST).softmax(-1) @ v,
]
edits = st.tuples(st.sampled_from(EDITS), st.integers(1, N - 1), st.sampled_from([True, True, False]))


@settings(max_examples=40)
@given(st.sampled_from(STARTS), st.lists(edits, min_size=1, max_size=3), st.sampled_from(USES), st.none() | edits)
def test_a_mask_that_is_built_in_place_is_judged_by_its_values(start, before, use, between):
    def attend(q, k, v, given):
        mask = start(q)
        for changes in (before, [between] if between else []):
            for edit, at, value in changes:
                edit(mask, at, value)
            # Backward needs the mask as it was.
            v = use(q, k, v, mask.clone() if between else mask)
        return v

    run_in_parts(Stack([Layer(attend)]), triangle(), {1, 3, 6})


def test_a_causal_mask_that_is_built_in_place_still_runs_in_parts():
    def attend(q, k, v, given):
        mask = torch.zeros(N, N, dtype=torch.bool)
        for row in range(N):
            mask[row, : row + 1] = True
        return sdpa(q, k, v, mask)

    assert run_in_parts(Stack([Layer(attend)]), triangle(), {1, 5}) == (3, 1.0)


def test_two_readings_of_a_written_tensor_are_not_taken_to_be_equal():
    def attend(q, k, v, given):
        counts = torch.zeros(N, N, dtype=torch.long)
        earlier = counts + 0
        counts[:, :4] = 1
        return sdpa(q, k, v, (back(q) >= 0) | (counts + 0 != earlier))

    assert run_in_parts(Stack([Layer(attend)]), triangle(), {1, 5})[0] == 2
