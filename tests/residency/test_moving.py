"""Moving weights keeps what shares their memory, what is inside them, and what scales their gradients."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fxsplit
from fxsplit.frontend.split import split_of
from tests import zoo
from tests.device_memory import cap
from tests.runtime.streaming.conftest import streaming_everything  # noqa: F401
from tests.runtime.streaming.support import ONE, chain, on_host, size_of
from tests.support import TWO, assert_close, devices_of, report

pytestmark = [pytest.mark.usefixtures("streaming_everything")]
SPLIT = {"devices": TWO, "split_at": [2]}
STREAMED = {"devices": ONE, "offload": True}
BESIDE_CPU = {"devices": ["sim:0", "cpu"], "split_at": [2]}
EITHER_WAY = pytest.mark.parametrize("options", [SPLIT, STREAMED], ids=["split", "streamed"])


def assert_same(program, options):
    """``program(place)`` gives the same tensors whether ``place`` moves its model to one device or compiles it."""
    results = []
    for place in (lambda model: fxsplit.compile(model, **options), lambda model: model.to("sim:0")):
        torch.manual_seed(0)
        results.append(tree_leaves(program(place)))
    for got, want in zip(*results, strict=True):
        assert_close(got, want)


def batch(width=8):
    return torch.randn(4, width).to("sim:0")


def train(model, after_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (model(batch()) - 1).square().mean().backward()
        optimizer.step()
        after_step()
    return list(model.parameters())


@EITHER_WAY
@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[2:].t()], ids=["transposed", "partial"])
def test_weights_that_overlap_stay_tied(options, view):
    def program(place):
        model = chain(8, 1).to("sim:0")
        weight = nn.Parameter(view(model[0].weight))
        model.insert(2, nn.Linear(8, weight.shape[1])).append(nn.Linear(weight.shape[1], 8)).to("sim:0")
        model[3].weight = weight
        return train(place(model))

    assert_same(program, options)


def test_the_planner_keeps_the_users_of_overlapping_weights_together():
    model = chain(8, 4)
    model[6].weight = nn.Parameter(model[0].weight.t())
    plan = fxsplit.plan(model, devices=TWO, objective="memory", example_args=(batch(),))
    device_of = {site: stage.device for stage in plan.solution.stages for site in stage.sites}
    assert device_of[0] == device_of[6]
    assert set(device_of.values()) == {0, 1}


class Counter(nn.Linear):
    def __init__(self, count):
        super().__init__(8, 8, device=count.device)
        self.register_buffer("count", count)

    def forward(self, x):
        return super().forward(x) * self.count.add_(1).mean()


def test_a_write_to_a_buffer_reaches_one_that_overlaps_it():
    def program(place):
        counts = torch.zeros(3, device="sim:0")
        model = place(nn.Sequential(Counter(counts[:2]), nn.Tanh(), Counter(counts[1:])))
        return model(batch()), model(batch()), counts

    assert_same(program, SPLIT)


@EITHER_WAY
@pytest.mark.parametrize("start", ["cpu", "sim:0"])
def test_a_kept_state_dict_follows_the_weights(options, start):
    def program(place):
        model = place(chain(8, 2).to(start))
        live = model.state_dict()
        average = copy.deepcopy(live)
        train(model, lambda: [average[name].copy_(0.5 * average[name] + 0.5 * live[name]) for name in live])
        torch.save(live, file := io.BytesIO())
        (other := chain(8, 2)).load_state_dict(live, assign=True)
        assert {type(each) for each in other.parameters()} == {nn.Parameter}
        assert f"{live['2.weight'].zero_().sum():.1f}" == "0.0"
        return copy.deepcopy(live), average, torch.load(io.BytesIO(file.getvalue())), model(batch())

    assert_same(program, options)


@pytest.mark.parametrize("start", ["cpu", "sim:0"])
@pytest.mark.parametrize("options", [SPLIT, BESIDE_CPU], ids=["split", "cpu stage"])
def test_an_earlier_alias_is_separated_only_where_to_would_separate_it(options, start):
    def program(place):
        checkpoint, model = chain(8, 2).to(start).state_dict(), chain(8, 2)
        model.load_state_dict(checkpoint, assign=True)
        return train(place(model)), checkpoint

    assert_same(program, options)


def test_a_flat_buffer_is_refused_only_while_it_is_held():
    model = chain(8, 2).to("sim:0")
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    fxsplit.compile(model, **SPLIT)
    with pytest.raises(fxsplit.FxsplitError, match="views of one tensor outside the model"):
        model(batch())
    flat.zero_()
    assert not any(each.any() for each in model.parameters())
    del flat
    model(batch())
    assert devices_of(model) == set(TWO)


def test_kept_gradients_and_their_aliases_follow_the_weights():
    def program(place):
        model = place(chain(8, 2).to("sim:0"))
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        kept = [(each.grad, each.grad.view(-1)) for each in model.parameters()]
        aliases = [each.grad.detach() for each in model.parameters()]
        del kept[-2:]
        (model(batch()).sum() + model(batch()).square().sum()).backward()
        return kept, aliases

    assert_same(program, SPLIT | {"microbatches": 2})


def test_a_flat_buffer_of_gradients_is_refused():
    model = chain(8, 2).to("sim:0")
    flat = torch.zeros(2, 8, device="sim:0")
    for bias, row in zip((each for each in model.parameters() if each.dim() == 1), flat, strict=True):
        bias.grad = row
    with pytest.raises(fxsplit.FxsplitError, match=r"bias.grad must go to different devices"):
        fxsplit.compile(model, **SPLIT)(batch())


class Viewing(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + self.rows[0]


def test_an_alias_that_the_model_holds_leaves_its_results_plain():
    def program(place):
        model = Viewing(*chain(8, 2)).to("sim:0")
        model.rows = [model[2].weight.detach()[0]]
        train(place(model))
        result = model(batch())
        assert type(result) is torch.Tensor
        return result

    assert_same(program, SPLIT)


class Boxing(nn.Sequential):
    class Box:
        pass

    def forward(self, x):
        box = self.Box()
        box.loss = super().forward(x).sum()
        return box


def test_a_backward_is_pending_inside_any_object_and_while_its_graph_is_retained():
    model = fxsplit.compile(Boxing(*chain(8, 2)), **SPLIT)
    loss, pending = model(batch()).loss, split_of(model).account.pending
    assert pending
    loss.backward(retain_graph=True)
    assert pending
    loss.backward()
    assert not pending


class Int8(torch.Tensor):
    """Like torchao's weights, it implements ``linear`` itself, and few other ops."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Int8(**inner)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            args = tree_map_only(Int8, lambda each: each.codes * each.scale, args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True
        assert op in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default)
        device = (kwargs or {}).get("device", args[0].device)
        return Int8(args[0].codes.detach().to(device), args[0].scale.detach().to(device))


def int8_chain(width, depth):
    model = chain(width, depth)
    for layer in model[::2]:
        scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        layer.weight = nn.Parameter(Int8((layer.weight.detach() / scale).round().to(torch.int8), scale), False)
    return model


@EITHER_WAY
@pytest.mark.filterwarnings("ignore:.*eagerly")
def test_weights_that_wrap_other_tensors(options):
    def program(place):
        model = place(int8_chain(8, 2))
        kept, snapshot = model.state_dict()["2.weight"], model[2].weight.cpu()
        train(model)
        model[2].weight.scale.mul_(2)
        assert model[2].weight.codes.device == model[2].weight.device
        assert not hasattr(model, "hf_device_map") or model[2].weight.device != torch.device("sim:0")
        return model(batch()), model[0].bias, kept.scale, snapshot.scale

    assert_same(program, options)


@torch.no_grad()
def test_such_weights_count_as_what_they_store():
    model = int8_chain(256, 12)
    cap(ONE, 0.6 * size_of(model))
    fxsplit.compile(model, devices=ONE)(batch(256))
    assert devices_of(model) == set(ONE)


@torch.no_grad()
def test_with_offload_those_of_an_unknown_library_count_as_unpacked(monkeypatch):
    monkeypatch.undo()
    model = int8_chain(256, 12)
    cap(ONE, 0.6 * size_of(model))
    fxsplit.compile(model, **STREAMED)(batch(256))
    assert on_host(model)


@pytest.mark.parametrize(("bits", "options"), [(4, SPLIT), (4, STREAMED), (8, SPLIT)])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_bitsandbytes_quantizes_at_the_first_placement(bits, options):
    layers = pytest.importorskip("bitsandbytes").nn

    def layer():
        return layers.Linear4bit(64, 64) if bits == 4 else layers.Linear8bitLt(64, 64, has_fp16_weights=False)

    @torch.no_grad()
    def program(place):
        model = place(nn.Sequential(layer(), nn.Tanh(), layer()))
        results = model(batch(64)), model(batch(64)), model[2].weight
        assert not hasattr(model, "hf_device_map") or report(model)["mode"] == "graph"
        return results

    assert_same(program, options)


@torch.no_grad()
def test_assigned_weights_take_the_room_of_the_old_ones():
    model, checkpoint, x = chain(), chain(), batch(256)
    cap(ONE, 1.5 * size_of(model))
    fxsplit.compile(model, devices=ONE)(x)
    model.load_state_dict(checkpoint.state_dict(), assign=True)
    with pytest.warns(UserWarning, match="was not moved"):
        model.to("sim:0")
    assert_close(model(x), checkpoint(x.cpu()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("options", "inputs"), [(STREAMED, "sim:0"), (SPLIT, "cpu")], ids=["gradients", "loss"])
def test_a_gradient_scaler_with_something_on_the_host(fused, options, inputs):
    def program(place):
        model, scaler = place(chain(8, 2)), torch.amp.GradScaler("sim", init_scale=64.0)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=fused)
        for weight in (1, torch.inf, 1):
            x = batch().to(inputs) if hasattr(model, "hf_device_map") else batch()
            scaler.scale(weight * model(x).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return list(model.parameters()), torch.tensor(scaler.get_scale())

    assert_same(program, options)


@pytest.mark.parametrize("fused", [False, True])
def test_a_learning_rate_on_the_accelerator(fused):
    def program(place):
        model, rate = place(chain(8, 2)), torch.tensor(0.1, device="sim:0")
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=fused)
        for _ in range(2):
            model(batch()).square().mean().backward()
            optimizer.step(), rate.mul_(3)
        return list(model.parameters())

    assert_same(program, STREAMED)


@torch.no_grad()
def test_the_device_of_a_model_whose_first_weight_is_streamed():
    model, ids = fxsplit.compile(zoo.llama().eval(), **STREAMED), zoo.tokens(1, 4)
    for _ in range(2):
        model(ids.to(model.device))
    assert "model.embed_tokens.weight" in on_host(model)
    assert model.device == model.model.device == torch.device("sim:0")
    assert fxsplit.restore(model, "cpu").device == torch.device("cpu")


@EITHER_WAY
def test_hooks_on_the_accumulators_of_gradients_outlast_a_move(options):
    def program(place):
        model = place(chain(8, 2))
        nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in model.parameters()]
        for node, weight in zip(nodes, model.parameters(), strict=True):
            node.register_prehook(lambda gradients: (2 * gradients[0],))
            node.register_hook(lambda *_, weight=weight: setattr(weight, "grad", weight.grad + 1))
        model(torch.randn(4, 8).to("sim:0")).sum().backward()
        return [each.grad for each in model.parameters()]

    assert_same(program, options)
