"""Fine-tunes BERT for a few steps, split and unsplit, and prints the plan with both losses and step times.

It uses the GPUs if there are several, and two CPU workers otherwise.
"""

import argparse
import copy
import time

import torch
import transformers

import fxsplit

# Written and labelled by a language model, for this demo.
PRAISE = [
    "The soup arrived hot, and it was the best thing I have eaten all winter.",
    "A patient, funny book that I finished in two evenings and lent out the next day.",
    "The battery lasts all week and the screen is easy to read in the sun.",
    "Our room was quiet and spotless, and the staff remembered our names.",
    "Every scene earns its place, and the ending left the whole cinema in tears.",
    "They fixed my bicycle in an hour and charged less than they had quoted.",
    "The course explains hard ideas so clearly that they seem obvious afterwards.",
    "These boots kept my feet warm and dry through ten days of rain.",
]
COMPLAINTS = [
    "We waited an hour for cold pasta, and nobody came to apologise.",
    "The plot goes nowhere and the characters all talk like the same dull person.",
    "It stopped charging after a month, and support never answered my messages.",
    "The walls were so thin that we heard the lift all night long.",
    "Three hours of noise and speeches that I would like to have back.",
    "The parcel came late, crushed, and with half of the parts missing.",
    "The lecturer reads his slides aloud and refuses to take any questions.",
    "The zip broke on the first day and the colour ran in the wash.",
]


def fine_tune(model: torch.nn.Module, batch: dict[str, torch.Tensor], steps: int) -> list[tuple[float, float]]:
    """The loss and the seconds of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    history = []
    for _ in range(steps):
        began = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for index in range(torch.accelerator.device_count()):
            torch.accelerator.synchronize(index)
        history.append((loss.item(), time.perf_counter() - began))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    flags = parser.parse_args()

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices, home = (gpus, "cuda:0") if len(gpus) > 1 else (["cpu:0", "cpu:1"], "cpu")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        flags.model, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    # Each review is a run of three sentences, which gives the devices more to do.
    reviews = [" ".join((side * 2)[start : start + 3]) for side in (PRAISE, COMPLAINTS) for start in range(len(side))]
    labels = torch.tensor([1] * len(PRAISE) + [0] * len(COMPLAINTS))
    batch = dict(tokenizer(reviews, padding=True, return_tensors="pt").to(home), labels=labels.to(home))

    print(f"Training the unsplit model on {home} ...", flush=True)
    unsplit = fine_tune(copy.deepcopy(model).to(home), batch, flags.steps)
    print(f"Training on {', '.join(devices)}; the first step also measures and plans ...", flush=True)
    split = fine_tune(fxsplit.compile(model, devices=devices), batch, flags.steps)

    print(f"\n{fxsplit.explain(model)}\n\nstep   loss: unsplit    split   seconds: unsplit   split")
    for step, ((plain_loss, plain_s), (loss, seconds)) in enumerate(zip(unsplit, split, strict=True), 1):
        print(f"{step:4} {plain_loss:15.5f} {loss:8.5f} {plain_s:18.2f} {seconds:7.2f}")


if __name__ == "__main__":
    main()
