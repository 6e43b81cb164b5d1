import gc

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fxsplit
from tests import zoo
from tests.support import THREE, TWO, assert_close, assert_same_step, balanced, devices_of, report, split


@pytest.mark.parametrize("name", ["DataDependent", "UNet", "mixtral", "transformer"])
def test_the_models_own_python_runs_across_devices(name):
    build, make_inputs, _ = zoo.MODELS[name]
    model, reference = balanced(build(), THREE, mode="eager")
    for rows in (4, 3):
        args, kwargs = make_inputs(rows, 0)
        assert_same_step(model, reference, *args, **kwargs)
    assert len(devices_of(model)) > 1


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def forward(self, rows):
        hidden = self.inner(nn.utils.rnn.pad_sequence(rows, batch_first=True))
        self.spread = hidden.std()
        return hidden if hidden.sum() > 0 else -hidden


def test_inside_an_eager_model_the_largest_capturable_part_is_pipelined():
    model, reference = split(Outer(), split_at=["inner.2"], microbatches=2)
    assert_same_step(model, reference, [torch.randn(length, 8) for length in (3, 1, 2)])
    assert (report(model)["mode"], report(model)["microbatches"]) == ("eager", 2)
    assert model.spread.device.type == "cpu"
    assert_close(model.spread, reference.spread)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def test_lengths_of_packed_sequences_stay_on_the_host():
    model, reference = split(Packed(), THREE, split_at=["rnn", "head"])
    assert_same_step(model, reference, torch.randint(9, (3, 5)), torch.tensor([2, 5, 3]))
    assert devices_of(model) == set(THREE)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)

    def block(self, x):
        return nn.functional.dropout(self.second(self.first(x)), 0.5) + x

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_span_devices_and_keeps_its_dropout_masks(reentrant):
    model = fxsplit.compile(Checkpointed(reentrant), devices=TWO, split_at=["second"], mode="eager")
    x = torch.randn(4, 32, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_close((x.grad * x).sum(1), y.sum(1), floor=1e-5)


class Story(nn.Module):
    """``tell(early, late)`` gets a tensor from each of two devices."""

    def __init__(self, tell):
        super().__init__()
        self.a, self.b, self.tell = nn.Linear(8, 8), nn.Linear(8, 8), tell
        self.act = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))

    def forward(self, x):
        early, late = self.a(x) + 1, self.b(x) + 1
        seen = self.tell(self, early, late)
        return early * 2, late * 3, seen * 5 if torch.is_tensor(seen) else early


def write_then_read_alias(_, early, late):
    alias = early.to(late.device)
    early.mul_(3)
    return alias


def write_through_data_between_reads(_, early, late):
    data, late = early.data, late.detach()
    before = late + early
    data.add_(1)
    return before * (late + early)


def running_statistics(_, early, late):
    mean, variance = torch.zeros(8, device=early.device), torch.ones(8, device=early.device)
    torch.batch_norm(late, torch.ones_like(late[0]), None, mean, variance, True, 0.5, 1e-5, False)
    return mean + variance


WRITES = {
    "type_as": lambda _, early, late: early.type_as(late).__setitem__((slice(None), 0), late[:, 0]),
    "to a tensor": lambda _, early, late: early.to(late).contiguous().view(-1)[:3].zero_(),
    "to a device": lambda _, early, late: early[1:, ::2].to(device=late.device).add_(late[1:, ::2]),
    "there and back": lambda _, early, late: early.to(late).to(early).mul_(2),
    "as_tensor": lambda _, early, late: nn.functional.relu(torch.as_tensor(early, device=late.device).sub_(1), True),
    "detached": lambda _, early, late: early.to(late).detach().fill_(2),
    "data": lambda _, early, late: early.to(late).data.fill_(2),
    "out": lambda _, early, late: torch.add(late.detach(), 1, out=early.to(late).detach()),
    "two outs": lambda _, early, late: torch.aminmax(late.detach(), dim=0, out=(early.data[0], late.data[1].clone())),
    "foreach": lambda _, early, late: torch._foreach_add_([early, late], [late * 2, early * 2]),
    "a returned view": lambda _, early, late: torch.broadcast_tensors(early, late)[0].add_(1),
    "a library's module": lambda self, early, late: self.act(early.sub_(1)),
    "a library's module on an alias": lambda self, early, late: self.act(early.sub_(1).to(late)),
    "to the original": write_then_read_alias,
    "between reads": write_through_data_between_reads,
    "running statistics": running_statistics,
    "a real copy": lambda _, early, late: early.to(late.device, copy=True).zero_(),
    "another dtype": lambda _, early, late: early.to(late.device, torch.float64).zero_(),
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_write_reaches_all_that_it_would_on_one_device(context):
    model, reference = split(Story(lambda *_: None), split_at=["b"], mode="eager")
    for name, tell in WRITES.items():
        model.tell = reference.tell = tell
        with context():
            try:
                assert_same_step(model, reference, torch.randn(4, 8), device="sim:0")
            except Exception as error:
                error.add_note(f"The write was: {name}")
                raise


def test_a_copy_to_the_host_stays_a_snapshot():
    model = fxsplit.compile(
        Story(lambda _, early, late: (early.to("cpu"), early.zero_())[0]), devices=TWO, mode="eager"
    )
    early, _, snapshot = model(torch.randn(4, 8))
    assert (bool(early.any()), bool(snapshot.all())) == (False, True)


class Precisions(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = checkpoint(self.b, self.a(x), use_reentrant=False)
        normed = self.norm(hidden)
        with torch.autocast(x.device.type, enabled=False):
            by_input = self.c(hidden.float())
        with torch.autocast(hidden.device.type, enabled=False):
            by_hidden = self.c(hidden.float())
        return hidden, normed, hidden.softmax(-1), by_input, by_hidden, self.c(normed)


def test_a_stage_on_the_cpu_follows_the_accelerators_autocast():
    model, reference = split(Precisions(), ["sim:0", "cpu"], split_at=["b"], mode="eager")
    x = torch.randn(4, 8).to("sim:0")
    with torch.autocast("sim", torch.bfloat16):
        got, want = model(x), reference.to("sim:0")(x)
        assert not torch.is_autocast_enabled("cpu")
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, tolerance=0.02)
    for results in (got, want):
        sum(each.float().square().sum() for each in results).backward()
    assert_close(model.a.weight.grad, reference.a.weight.grad, tolerance=0.05)


def test_a_custom_kernel_finds_its_operands_device_current():
    seen = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.clone()
            seen.append((result.device.index, torch.accelerator.current_device_index()))
            return result

        @staticmethod
        def backward(ctx, gradient):
            return Kernel.forward(ctx, gradient)

    story = Story(lambda _, early, late: Kernel.apply(late) + Kernel.apply(early))
    model = fxsplit.compile(story, devices=TWO, split_at=["b"], mode="eager")
    model(torch.randn(4, 8))
    seen.clear()
    model(torch.randn(4, 8))[2].sum().backward()
    assert sorted(seen) == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_an_eager_call_keeps_no_tensor_even_until_the_next_collection(context):
    story = Story(lambda self, early, late: self.act(early.to(late).detach() + early * late))
    model, x = fxsplit.compile(story, devices=TWO, split_at=["b"], mode="eager"), torch.randn(4, 8)
    with context():
        model(x)
        gc.collect()
        gc.disable()
        try:
            before = list(map(torch.accelerator.memory_allocated, TWO))
            model(x)
            assert list(map(torch.accelerator.memory_allocated, TWO)) == before
        finally:
            gc.enable()
