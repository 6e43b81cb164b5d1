import copy

import datasets
import peft
import pytest
import torch
import transformers as T
import trl

from tests import zoo
from tests.integrations.models import adapted, quantized_llama, tokenizer
from tests.recipes import run_recipe
from tests.support import TWO, WORKERS, assert_close, balanced, devices_of, report

QUIET = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
STEPS = {
    "max_steps": 2,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "save_strategy": "no",
}


def classified_rows():
    return [{"input_ids": zoo.tokens(1, 6)[0], "labels": index % 2, "unused": "text"} for index in range(16)]


def text_rows(lengths=(8,)):
    rows = [zoo.tokens(1, lengths[index % len(lengths)])[0].tolist() for index in range(8)]
    return datasets.Dataset.from_list([{"input_ids": row, "labels": row} for row in rows])


def trainer_for(model, folder, rows, **settings):
    return T.Trainer(model, T.TrainingArguments(folder, **QUIET | STEPS | settings), train_dataset=rows)


def assert_same_updates(model, reference, start, tolerance):
    changes = [
        torch.cat(
            [
                (p.detach().cpu() - q).flatten()
                for p, q in zip(each.parameters(), start.parameters(), strict=True)
                if p.requires_grad
            ]
        )
        for each in (model, reference)
    ]
    assert changes[1].norm() > 1e-3
    assert_close(*changes, "the updates", tolerance=tolerance)


def test_trainer_trains_evaluates_saves_and_resumes(tmp_path):
    rows, start = classified_rows(), zoo.bert_classifier()

    def train(model, folder, resume=None):
        settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(model, tmp_path / folder, rows, **settings)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.evaluate(rows)["eval_loss"]

    want = train(reference := copy.deepcopy(start), "plain")
    for folder, resume in (("split", None), ("resumed", str(tmp_path / "split/checkpoint-2"))):
        model, _ = balanced(copy.deepcopy(start), microbatches=2)
        assert train(model, folder, resume) == pytest.approx(want, rel=1e-3)
        assert (devices_of(model), report(model)["microbatches"]) == (set(TWO), 2)
    assert_same_updates(type(start).from_pretrained(tmp_path / "resumed/checkpoint-3"), reference, start, 1e-2)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [(TWO, {"bf16": True}), (["sim:1"], {}), (WORKERS, {"use_cpu": True})],
    ids=["bf16", "one device", "cpu workers"],
)
def test_trainer_leaves_the_model_where_it_is(devices, settings, tmp_path, monkeypatch):
    if devices is WORKERS:
        monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    monkeypatch.setattr(T.training_args, "is_torch_bf16_gpu_available", lambda: True)
    rows, start = classified_rows(), zoo.bert_classifier()
    model, reference = balanced(copy.deepcopy(start), devices, microbatches=2)
    trainer_for(reference, tmp_path, rows, **settings).train()
    trainer = trainer_for(model, tmp_path, rows, **settings)
    trainer.train()
    assert trainer.is_model_parallel
    assert devices_of(model) == ({"cpu"} if devices is WORKERS else set(devices))
    assert (report(model)["mode"], report(model)["microbatches"]) == ("graph", 2)
    assert_same_updates(model, reference, start, 0.1 if "bf16" in settings else 1e-2)


def test_checkpointed_adapters_are_pipelined_under_trainer(tmp_path):
    rows, start = text_rows(), adapted(quantized_llama())
    model, reference = balanced(copy.deepcopy(start), microbatches=2)
    for each in (reference, model):
        trainer_for(each, tmp_path, rows, gradient_checkpointing=True).train()
    assert (devices_of(model), report(model)["mode"], report(model)["microbatches"]) == (set(TWO), "graph", 2)
    assert_same_updates(model, reference, start, 1e-2)


@pytest.mark.parametrize("job", ["lora by the trainer", "qlora"])
def test_sft_trainer_is_pipelined_with_its_defaults(job, tmp_path, monkeypatch):
    monkeypatch.setattr(T.training_args, "is_torch_bf16_gpu_available", lambda: True)
    rows, start = text_rows(lengths=(8, 5, 7)), quantized_llama() if job == "qlora" else zoo.llama()
    model, reference = balanced(adapted(start) if job == "qlora" else start, microbatches=2)
    losses = []
    for each in (reference, model):
        torch.manual_seed(1)
        lora = peft.LoraConfig(task_type="CAUSAL_LM") if job == "lora by the trainer" else None
        settings = trl.SFTConfig(tmp_path, **QUIET | STEPS, logging_steps=1)
        trainer = trl.SFTTrainer(each, settings, train_dataset=rows, processing_class=tokenizer(), peft_config=lora)
        trainer.train()
        losses.append([entry[key] for entry in trainer.state.log_history[:2] for key in ("loss", "grad_norm")])
    assert losses[1] == pytest.approx(losses[0], rel=3e-2)
    assert (devices_of(model), report(model)["microbatches"]) == (set(TWO), 2)


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(T.training_args, "is_torch_bf16_gpu_available", lambda: True)
    return tmp_path / "model"


def test_the_trainer_recipe(in_a_folder, monkeypatch):
    (start := zoo.bert_classifier()).save_pretrained(in_a_folder)
    given = {"name": in_a_folder, "rows": classified_rows()[:8]}
    model = run_recipe("huggingface.md", "Trainer", **given)["model"]
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # the hub has none for simulated devices
    reference = run_recipe("huggingface.md", "Trainer", split=False, **given)["model"]
    assert devices_of(model) == set(TWO)
    assert_same_updates(model, reference, start, 0.3)


def test_the_qlora_recipe(in_a_folder):
    for each in (zoo.llama(), tokenizer()):
        each.save_pretrained(in_a_folder)
    given = {"name": str(in_a_folder), "rows": text_rows()}
    runs = [run_recipe("huggingface.md", "LoRA, QLoRA and SFTTrainer", split=each, **given) for each in (True, False)]
    assert devices_of(runs[0]["model"]) == set(TWO)
    adapters = [run["model"].model.model.layers[0].self_attn.v_proj.lora_B.default.weight for run in runs]
    assert adapters[1].any()
    assert_close(*adapters, floor=0, tolerance=0.3)
