"""Fine-tunes a pretrained language model with LoRA on one long sequence at a time, and lets it write.

    python examples/lora_one_sequence.py --devices cuda:0,cuda:1
    python examples/lora_one_sequence.py --devices cpu:0,cpu:1 --length 256 --steps 10     # no GPU

A batch of one has no samples to divide, so fxsplit pipelines the sequence's tokens. The text is fxsplit's own manual,
unless --text names other files. It needs peft, besides the huggingface extra.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import fxsplit

MANUAL = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))


def read_text(path):
    """A UTF-8 file's text, with or without a byte order mark."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None


@torch.no_grad()
def loss_on(model, sequence):
    return model.eval()(input_ids=sequence, labels=sequence).loss.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", help="such as cuda:0,cuda:1; by default, every GPU")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=read_text, nargs="+", help="files to learn from")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--microbatches", default="auto", help="parts of a sequence; by default, the planner chooses")
    parser.add_argument("--output", default="lora-adapter", help="the folder for the trained adapter")
    options = parser.parse_args(arguments)
    if options.length < 2:
        parser.error("--length must be at least 2")

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = "\n\n".join(options.text or map(read_text, MANUAL))
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    if tokens.numel() < 2 * options.length:
        parser.error(f"the text has {tokens.numel()} tokens, fewer than two sequences: lower --length, or add text")
    *training, held_out = tokens[0].unfold(0, options.length, options.length).split(1)

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    model = fxsplit.compile(model, devices=options.devices, microbatches=options.microbatches)

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    model.train()
    for step, index in enumerate(torch.randint(len(training), (options.steps,)).tolist(), 1):
        loss = model(input_ids=training[index], labels=training[index]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step}: loss {loss.item():.3f}")
    report = fxsplit.explain(model)
    print(report)

    with model.disable_adapter():
        before = loss_on(model, held_out)
    after = loss_on(model, held_out)
    print(f"The loss on a held-out sequence went from {before:.3f} to {after:.3f}.")
    prompt = held_out[:, : options.length // 2]
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32, do_sample=False)
    print(f"It continues that sequence with: {tokenizer.decode(written[0, prompt.shape[1] :])!r}")
    model.save_pretrained(options.output)
    print(f"The adapter is in {options.output}.")
    return report, before, after


if __name__ == "__main__":
    main()
