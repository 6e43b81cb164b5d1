import copy

import accelerate
import lightning
import pytest
import torch
import transformers as T
from torch import nn

import fxsplit
from tests import zoo
from tests.device_memory import cap
from tests.integrations.models import tokenizer
from tests.recipes import run_recipe
from tests.support import TWO, assert_close, assert_same_state, assert_same_step, balanced, devices_of, report

pytestmark = pytest.mark.filterwarnings("ignore:The model is split by fxsplit")


def chain(width=8):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))


class Job(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = chain()

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2, eps=1e-3)


def test_lightning_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader, first = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4), lightning.Trainer(max_epochs=1)
    first.fit(Job(), loader)
    given = {"loader": loader, "checkpoint": first.checkpoint_callback.best_model_path}
    reference = run_recipe("libraries.md", "Lightning", split=False, job=Job(), **given)["job"]
    job = run_recipe("libraries.md", "Lightning", job=Job(), **given)["job"]
    assert_same_state(job, reference)
    # This time the weights are in place when Lightning moves the optimizer's state.
    lightning.Trainer(max_epochs=2, enable_checkpointing=False).fit(job, loader, ckpt_path=given["checkpoint"])
    assert_same_state(job, reference)
    assert devices_of(job) == set(TWO)


class Projector:
    def __init__(self, basis):
        self.basis = basis


class Nested(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        for each in self.param_groups[0]["params"]:
            ones = [torch.ones_like(each, device="cpu") for _ in range(3)]
            self.state[each] = {"step": torch.tensor(0), "all": [{"a": (ones[0], [ones[1]])}, Projector(ones[2])]}

    @torch.no_grad()
    def step(self):
        for each, state in self.state.items():
            (first, (second,)), projector = state["all"][0]["a"], state["all"][1]
            each -= each.grad * first * second * projector.basis
            assert state["step"].is_cpu


@pytest.mark.parametrize("is_placed_first", [True, False])
def test_nested_optimizer_state_is_with_its_parameter(is_placed_first):
    x = torch.randn(4, 8)
    model, reference = balanced(chain(), example_args=x if is_placed_first else None)
    optimizers = [Nested(each.parameters()) for each in (model, reference)]
    assert_same_step(model, reference, x)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_state(model, reference)


def test_accelerate_prepares_and_unwraps():
    start, batches = zoo.bert_classifier(), [zoo.classified(4, 0)[1]]
    model = run_recipe("libraries.md", "accelerate", model=copy.deepcopy(start), batches=batches)["model"]
    assert (devices_of(model), report(model)["mode"]) == (set(TWO), "graph")
    start(**batches[0]).loss.backward()
    change = model.classifier.weight.cpu() - start.classifier.weight
    assert_close(change, -0.1 * start.classifier.weight.grad, tolerance=0.1)
    # Without accelerate's autocast, it is as exact as ever.
    start.load_state_dict(model.state_dict())
    start.zero_grad()
    assert_same_step(model, start, **batches[0])


def test_accelerate_finds_a_batch_that_fits():
    model = fxsplit.compile(chain(64), devices=TWO, recompute=False)
    cap(TWO, 1 << 20)
    sizes = iter([1024, 256])

    @accelerate.find_executable_batch_size(starting_batch_size=1 << 14, reduce_batch_size_fn=lambda: next(sizes))
    def train(batch_size):
        model(torch.randn(batch_size, 64)).sum().backward()
        return batch_size

    assert train() <= 1024


def test_a_sentence_transformer_is_pipelined(tmp_path):
    for each in (T.BertModel(T.BertConfig(**zoo.BERT)), tokenizer()):
        each.save_pretrained(tmp_path)
    given = {"name": str(tmp_path), "texts": ["3 4 5", "6 7", "8 9 10 11", "12"]}
    got, want = (run_recipe("libraries.md", "Sentence Transformers", split=each, **given) for each in (True, False))
    assert_close(*(torch.from_numpy(each["embeddings"]) for each in (got, want)))
    model, reference = fxsplit.compile(got["model"], devices=TWO, objective="memory", microbatches=2), want["model"]
    assert_close(*(each.encode(given["texts"], convert_to_tensor=True) for each in (model, reference)))
    assert report(model)["microbatches"] == 2
    assert all(stage["flops"] for stage in report(model)["stages"])
    for each in (model, reference):
        each.train()(each.preprocess(given["texts"]))["sentence_embedding"][:, :3].sum().backward()
    assert_same_state(model, reference)
    assert (devices_of(model), report(model)["microbatches"]) == (set(TWO), 2)


def test_a_transformers_pipeline_takes_a_device(tmp_path, monkeypatch):
    for each in (zoo.llama(), tokenizer()):
        each.save_pretrained(tmp_path)
    given = {"name": str(tmp_path), "prompts": ["3 4 5", "6 7 8"]}
    got = run_recipe("huggingface.md", "pipeline", **given)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # the hub has none for simulated devices
    assert got["texts"] == run_recipe("huggingface.md", "pipeline", split=False, **given)["texts"]
    assert devices_of(got["model"]) == set(TWO)


def test_a_moving_average():
    start, batches = zoo.bert_classifier(), [zoo.classified(4, 0)[1] for _ in range(2)]

    def average(split):
        given = {"split": split, "model": copy.deepcopy(start), "batches": batches}
        return run_recipe("libraries.md", "Moving averages and reference models", **given)["average"]

    got, want = average(True), average(False)
    assert devices_of(got) == set(TWO)
    assert_same_step(got, want, **batches[0])
