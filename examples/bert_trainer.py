"""Fine-tunes BERT on two GPUs under a stock Hugging Face Trainer. One line differs from a single-GPU script.

    python examples/bert_trainer.py --devices cuda:0,cuda:1
    python examples/bert_trainer.py --devices cpu:0,cpu:1 --tiny     # no GPU and no download

The task needs no data set: say whether a sequence has more tokens from the lower half of the vocabulary.
"""

import argparse

import torch
import transformers

import fxsplit


def load_model(name, tiny):
    if not tiny:
        return transformers.AutoModelForSequenceClassification.from_pretrained(name)
    sizes = {
        "vocab_size": 16,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, initializer_range=0.1))


def make_rows(count, length, vocabulary):
    tokens = torch.randint(vocabulary, (count, length))
    labels = 2 * (tokens < vocabulary // 2).sum(1) > length
    return [{"input_ids": row, "labels": int(label)} for row, label in zip(tokens, labels, strict=True)]


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", help="such as cuda:0,cuda:1; by default, every GPU")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    parser.add_argument("--tiny", action="store_true", help="a small BERT with random weights instead")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="bert-trainer", help="the folder for the trained model")
    options = parser.parse_args(arguments)

    transformers.set_seed(0)
    model = load_model(options.model, options.tiny)
    # The tiny model would be fastest on one device, and objective="memory" spreads it all the same.
    model = fxsplit.compile(model, devices=options.devices, objective="memory" if options.tiny else "time")

    rows = make_rows(2176, 7 if options.tiny else 127, model.config.vocab_size)
    settings = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        learning_rate=5e-3 if options.tiny else 5e-5,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows[128:], compute_metrics=accuracy)
    trainer.train()
    print(fxsplit.explain(model))
    metrics = trainer.evaluate(rows[:128])
    print(f"Accuracy {metrics['eval_accuracy']:.0%}. The model is in {options.output}.")
    trainer.save_model()
    return model, metrics


if __name__ == "__main__":
    main()
