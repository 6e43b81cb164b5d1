"""What the simulated devices cannot check: streams, kernels, per-device generators and the allocator.

A test that names its device only as ``GPU`` can be tried on the simulator, by calling it from a file without the mark.
"""

import copy
import gc
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn

import fxsplit
from fxsplit.runtime.transfers import send
from tests import zoo
from tests.integrations.models import adapted, quantized_llama
from tests.replay.support import assert_same_answer, count_replays
from tests.runtime.shards.test_programs import normed
from tests.support import assert_close, assert_same_state, assert_same_step, balanced, report, split, to

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:The AccumulateGrad")]

MIXED = [f"{torch.accelerator.current_accelerator() or 'cuda'}:0", "cpu"]
GPU, CPU = map(torch.device, MIXED)
#: About 50 ms, which is far longer than the host takes to start a copy.
SLOW_CYCLES = 100_000_000


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    """With it, a convolution on the GPU differs from the CPU's in the fourth digit."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def nothing_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path))


@pytest.fixture(params=[MIXED[::-1], MIXED, ["cuda:0", "cuda:1"]], ids=",".join)
def devices(request):
    if "cuda:1" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return request.param


class Then(nn.Linear):
    def __init__(self, function, width=8):
        super().__init__(width, width)
        self.function = function

    def forward(self, x, *rest):
        return self.function(super().forward(x), *rest)


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.a, self.b = kind(width, width, 2, batch_first=True), kind(width, width, batch_first=True)

    def forward(self, x):
        self.a.flatten_parameters()
        return self.b(self.a(x)[0])[0]


# ---- results -------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("build", "cut"), [(zoo.bert_masked_lm, "bert.encoder.layer.1"), (zoo.llama, "model.layers.1")]
)
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_results_match_the_unsplit_model(devices, build, cut, mode):
    model, reference = split(build(), devices, split_at=[cut], microbatches=3, mode=mode)
    for rows, growth in ((8, 0), (5, 2)):
        assert_same_step(model, reference, device="cuda:0", **zoo.labelled(rows, growth)[1])


def test_train_step_matches_the_plain_loop(devices):
    model, reference = split(zoo.gpt2(), devices, split_at=["transformer.h.1"], microbatches=4)
    batch = zoo.labelled(8, 0)[1]
    want = reference(**batch).loss
    want.backward()
    assert_close(fxsplit.train_step(model, **batch), want)
    assert_same_state(model, reference)


def test_recomputation_repeats_each_devices_dropout(devices):
    layers = [nn.Linear(64, 64, bias=False), nn.Dropout(0.5), nn.Linear(64, 64, bias=False), nn.Dropout(0.5)]
    model, _ = split(nn.Sequential(*layers), devices, split_at=[2], microbatches=4, recompute=True)
    x = torch.ones(8, 64, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_close((x.grad * x).sum(1), y.sum(1), floor=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_autocast_matches_the_unsplit_model(devices, mode, dtype):
    model, reference = split(zoo.llama(), devices, split_at=["model.layers.1"], microbatches=2, mode=mode)
    batch = to(GPU, zoo.labelled(4, 0)[1])
    with torch.autocast("cuda", dtype):
        got, want = model(**batch), reference.cuda()(**batch)
    assert_close(got.logits, want.logits, tolerance=8 * torch.finfo(dtype).eps)
    got.loss.backward(), want.loss.backward()
    assert_close(model.lm_head.weight.grad, reference.lm_head.weight.grad, tolerance=16 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("nothing_measured")
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_recurrent_layers_run_as_a_graph(devices, kind):
    model, reference = split(Recurrent(kind, 16), devices, split_at=["b"], microbatches=2, mode="graph")
    for rows in (4, 6):
        assert_same_step(model, reference, torch.randn(rows, 5, 16), device="cuda:0")


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run_as_a_graph_under_autocast(kind):
    model, reference = split(Recurrent(kind, 16), [GPU], objective="time", microbatches=2, mode="graph")
    x = torch.randn(4, 5, 16, device=GPU)
    with torch.autocast(GPU.type, torch.float16):
        assert_close(model(x), reference.to(GPU)(x), tolerance=1e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_one_sequence_is_divided_along_its_tokens(devices, padded, dtype, tolerance):
    """Later parts attend to earlier keys: in half precision with flash attention, and otherwise with other kernels."""
    model, reference = split(zoo.llama().to(dtype), devices, split_at=["model.layers.1"], microbatches=3)
    ids = zoo.tokens(1, 70).to(GPU)
    mask = {"attention_mask": (torch.arange(70, device=GPU) < 66)[None]} if padded else {}
    got, want = (each(ids, labels=ids, **mask) for each in (model, reference.to(GPU)))
    assert report(model)["divided"] == "tokens"
    assert_close(got.logits, want.logits, tolerance=tolerance)
    got.loss.backward(), want.loss.backward()
    for ours, theirs in zip(model.model.layers, reference.model.layers, strict=True):
        assert_close(ours.self_attn.v_proj.weight.grad, theirs.self_attn.v_proj.weight.grad, tolerance=tolerance)


def test_experts_run_on_the_cpu_though_it_lacks_one_of_their_ops():
    size = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**size, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
    model, reference = split(transformers.MixtralForCausalLM(config), MIXED, split_at=["model.layers.1"])
    ids = torch.randint(64, (4, 6))
    assert_same_step(model, reference, device="cuda:0", input_ids=ids, labels=ids)
    assert all(parameter.is_cpu for parameter in model.model.layers[1].parameters())


@torch.library.custom_op("fxsplit_tests::double_on_gpu", mutates_args=(), device_types="cuda")
def double_on_gpu(x: torch.Tensor) -> torch.Tensor:
    assert x.device.index == torch.cuda.current_device()
    return 2 * x


double_on_gpu.register_fake(torch.empty_like)
double_on_gpu.register_autograd(lambda _, gradient: double_on_gpu(gradient))


@pytest.mark.parametrize("options", [{"split_at": [1], "mode": "graph"}, {"mode": "eager"}], ids=["graph", "eager"])
def test_a_custom_op_runs_on_a_device_that_has_it(devices, options):
    layers = nn.Sequential(*(Then(lambda h: double_on_gpu(h)) for _ in range(2)))
    model, reference = balanced(layers, devices, microbatches=2, **options)
    assert_same_step(model, reference.cuda(), torch.randn(4, 8, device=GPU), device="cuda:0")


# ---- shards --------------------------------------------------------------------------------------


@pytest.mark.parametrize(("shape", "axis"), [((16, 3, 12, 12), "samples"), ((1, 3, 96, 64), "rows")])
def test_a_conv_net_with_batch_norm_is_sharded(devices, shape, axis):
    model, reference = split(normed(), devices, shard=True)
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(shape), device=GPU)
    assert report(model)["sharded"] == axis


def test_the_tokens_of_one_sequence_are_sharded(devices):
    layers = (nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True) for _ in range(2))
    model, reference = split(nn.Sequential(*layers), devices, shard=True)
    assert_same_step(model, reference, torch.randn(1, 300, 64), device=GPU)
    assert report(model)["sharded"] == "tokens"


# ---- replay --------------------------------------------------------------------------------------


@pytest.mark.filterwarnings("error:fxsplit could not replay")
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
@pytest.mark.parametrize("names", [[GPU], ["cuda:0", "cuda:1"]], ids=["one", "two"])
def test_decoding_is_replayed(names, settings, monkeypatch):
    if len(names) > max(torch.cuda.device_count(), 1):
        pytest.skip("needs two GPUs")
    replays = count_replays(monkeypatch)
    model, reference = split(zoo.llama().eval(), names, split_at=["model.layers.1"][: len(names) - 1] or None)
    for rows, length in ((1, 7), (3, 12), (1, 9)):
        assert_same_answer(model, reference.to(GPU), rows, length, GPU, **settings)
    assert len(replays) > 40


# ---- other people's code -------------------------------------------------------------------------


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("streams", [False, True])
def test_grad_scaler_skips_and_takes_the_same_steps(streams, fused):
    layers = nn.Sequential(*(Then(torch.tanh, 256) for _ in range(32)))
    model, reference = offloaded(layers, 2)[:2] if streams else split(layers, MIXED, split_at=[16])
    x, scales = torch.randn(8, 256, device=GPU), []
    for each in (model, reference.to(GPU)):
        optimizer = torch.optim.AdamW(each.parameters(), eps=1e-3, fused=fused or None)
        scaler = torch.amp.GradScaler(GPU.type)
        for factor in (1.0, float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(factor * each(x).square().sum()).backward()
            scaler.step(optimizer), scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2.0**15] * 2
    assert_same_state(model, reference)
    assert any(each.is_cpu for each in model.parameters())


def test_adapters_train_on_4_bit_weights(devices):
    model, reference = split(adapted(quantized_llama()), devices, split_at=["base_model.model.model.layers.1"])
    assert_same_step(model, reference, device=GPU, **zoo.labelled(4, 0)[1])
    assert any(each.device == GPU for each in model.parameters() if each.dtype == torch.uint8)


def test_a_triton_kernel_at_a_cut_gets_addresses_of_its_own_device():
    pytest.importorskip("triton")
    from tests.triton_layers import Scale

    layers = nn.Sequential(nn.Linear(64, 64), Scale(64), nn.Linear(64, 64))
    model, reference = split(layers, MIXED[::-1], split_at=[1])
    reference[1].uses_triton = False
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(4, 64), device=GPU)


@pytest.mark.filterwarnings("error:fxsplit runs the model eagerly")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_stages_run_under_torch_compile(request, backend):
    request.addfinalizer(torch.compiler.reset)
    model, reference = split(nn.Sequential(*(Then(torch.tanh) for _ in range(2))), MIXED, split_at=[1], microbatches=2)
    model.compile(backend=backend)
    for _ in range(2):
        assert_same_step(model, reference, torch.randn(4, 8), device=GPU)
    assert model._fxsplit.last_call.is_compiled


@torch.no_grad()
@pytest.mark.parametrize("streams", [False, True])
def test_weights_are_read_from_a_checkpoint_onto_their_devices(streams, tmp_path):
    size = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 4}
    reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=zoo.VOCAB, **size)).eval()
    reference.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(copy.deepcopy(reference.config)).eval()
    limit = {"devices": [GPU], "offload": True, "max_memory": {GPU: 20 << 20}}
    options = limit if streams else {"devices": MIXED, "split_at": ["model.layers.4"]}
    fxsplit.compile(model, weights=tmp_path, **options)
    ids = zoo.tokens(2, 8)
    assert_close(model(ids.to(GPU)).logits, reference(ids).logits)
    assert {each.device for each in model.parameters()} == {GPU, CPU}


# ---- streams -------------------------------------------------------------------------------------


def test_a_copy_waits_for_a_slow_producer():
    x = torch.zeros(1 << 20, device=GPU)
    send(x, CPU).open()
    torch.cuda._sleep(SLOW_CYCLES)
    assert send(x.fill_(1), CPU).open().min() == 1


def test_a_slow_reader_keeps_what_it_was_sent():
    """Without ``record_stream``, the second copy would get the first one's memory while that is still to be read."""
    ones, twos = torch.ones(1 << 20), torch.full([1 << 20], 2.0)
    send(ones, GPU).open().sum().item()
    arrived = send(ones, GPU).open()
    torch.cuda._sleep(SLOW_CYCLES)
    total = arrived.sum()
    del arrived
    send(twos, GPU).open()
    assert total.item() == 1 << 20


@torch.library.custom_op("fxsplit_tests::slowly", mutates_args=(), tags=[torch.Tag.pointwise])
def slowly(x: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:
        torch.cuda._sleep(SLOW_CYCLES // 10)
    return x.clone()


slowly.register_fake(torch.empty_like)
slowly.register_autograd(lambda _, gradient: slowly(gradient))


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_pipeline_of_slow_stages_gives_the_same_results(devices, own_stream):
    layers = nn.Sequential(*(Then(lambda h: slowly(h), 256) for _ in range(2)))
    model, reference = split(layers, devices, split_at=[1], microbatches=4, mode="graph")
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(3):
            assert_same_step(model, reference, torch.randn(512, 256), device="cuda:0")


def test_a_gpu_that_is_left_out_gets_no_context():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    program = """
import torch, fxsplit
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
fxsplit.compile(model, devices="cuda:1,cpu", split_at=[1], microbatches=2)(torch.randn(4, 8)).sum().backward()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


# ---- planning ------------------------------------------------------------------------------------


@pytest.mark.usefixtures("nothing_measured")
def test_planning_asserts_nothing_on_the_device():
    def insert(h, mask, patches, counts):
        return h.masked_scatter(mask, patches).repeat_interleave(counts, 0, output_size=5)

    inputs = torch.ones(4, 8), torch.arange(8).expand(4, 8) < 2, torch.arange(8.0), torch.tensor([3, 0, 1, 1])
    assert_same_step(*balanced(Then(insert), "cuda:0"), *inputs, device="cuda:0")


@pytest.mark.usefixtures("nothing_measured")
def test_planning_draws_no_numbers_and_gives_no_warning():
    model, x = nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.randn(4, 16, 64)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    with warnings.catch_warnings(action="error", category=UserWarning):
        fxsplit.plan(model, devices=MIXED, example_args=(x,))
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def blocks(count=8):
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(count)))


def train(model, x):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def release():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(0)


def encoder():
    return nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4)))


MODELS = {
    "mlp": (blocks, (16384, 1024)),
    "attention": (encoder, (32, 512, 512)),
    "lstm": (lambda: Recurrent(nn.LSTM, 512), (64, 256, 512)),
    "gru": (lambda: Recurrent(nn.GRU, 512), (64, 256, 512)),
}


@pytest.mark.parametrize("name", MODELS)
def test_predicted_memory_is_what_training_uses_on_the_card_and_on_paper(name):
    build, shape = MODELS[name]
    model, x = build().cuda(), torch.randn(shape, device=GPU)
    train(model, x[:1])
    predicted = [report(fxsplit.plan(model, devices=each, example_args=(x,)))["peak_bytes"] for each in (GPU, "h100")]
    release()
    others = torch.cuda.memory_allocated() - sum(each.nbytes for each in model.parameters())
    train(fxsplit.compile(model, devices=GPU, example_args=(x,)), x)
    release()
    train(model, x)
    used = torch.cuda.max_memory_allocated() - others
    for (peak,) in map(dict.values, predicted):
        assert 0.9 * used <= peak <= 1.4 * used


def test_a_plan_that_just_fits_needs_no_second_try_from_the_allocator(request):
    """Reserved memory counts here: the pools of the streams that copy, and what fragmentation wastes."""
    model, x = blocks(), torch.randn(32768, 1024)
    fxsplit.compile(model, devices=["cpu", "cuda:0"], split_at=[1], microbatches=8, example_args=(x,))
    release()
    weights = sum(each.nbytes for each in model.parameters() if each.is_cuda)
    room = torch.cuda.memory_reserved() - weights + report(model)["peak_bytes"]["cuda:0"] + (256 << 20)
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    train(model, x)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == retries
    assert torch.cuda.max_memory_reserved() <= room


# ---- offloading ----------------------------------------------------------------------------------


def offloaded(model, share, **options):
    """On a GPU that may use ``share`` of the weights' size. Also returns the unsplit model, wholly on the GPU."""
    room = int(share * sum(each.nbytes for each in model.parameters()))
    model, reference = split(model, [GPU], objective="time", offload=True, max_memory={GPU: room}, **options)
    return model, reference.to(GPU), room


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_streamed_weights_train_as_resident_ones_do(mode):
    model, reference, _ = offloaded(nn.Sequential(*(Then(torch.tanh, 1024) for _ in range(32))), 0.8, mode=mode)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    for _ in range(3):
        x = torch.randn(64, 1024, device=GPU)
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            optimizer.zero_grad()
            for part in x.chunk(2):
                torch.cuda._sleep(SLOW_CYCLES)  # The loads get far ahead of the kernels that read them.
                each(part).square().sum().backward()
            optimizer.step()
        assert_same_state(model, reference)
    assert any(each.is_cpu for each in model.parameters())


@torch.no_grad()
def test_streaming_keeps_to_the_limit_and_sees_a_change_at_once():
    model, reference, room = offloaded(blocks(64), 0.5)
    x = torch.randn(64, 1024, device=GPU)
    model(x)
    release()
    others = torch.cuda.memory_allocated() - sum(each.nbytes for each in model.parameters() if each.is_cuda)
    for _ in range(2):
        got, want = model(x), reference(x)
        for weight in (*model.parameters(), *reference.parameters()):
            weight.mul_(1.5)
        assert_close(got, want)
    assert torch.cuda.max_memory_allocated() - others <= room
    assert any(each.is_pinned() for each in model.parameters())


def test_an_offloaded_model_generates_the_same_tokens():
    size = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=zoo.VOCAB, initializer_range=0.1, **size)
    model, reference, _ = offloaded(transformers.LlamaForCausalLM(config).eval(), 0.6)
    prompt = zoo.tokens(2, 8).cuda()
    assert torch.equal(*(each.generate(prompt, max_new_tokens=8, do_sample=False) for each in (model, reference)))
