"""A small local prompt learns in front of a frozen BERT, whose weights are read on a server and never leave it.

python examples/remote_prompt.py ssh://me@server/cuda:0

Run `fxsplit serve` on the server, and BERT stays loaded from one run to the next.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, BertModel

import fxsplit

PROMPT_LENGTH, BATCH = 8, 16


class Prompted(nn.Module):
    def __init__(self, bert: BertModel) -> None:
        super().__init__()
        self.prompt = nn.Embedding(PROMPT_LENGTH, bert.config.hidden_size)
        nn.init.normal_(self.prompt.weight, std=0.02)
        self.bert = bert.requires_grad_(False).eval()
        self.head = nn.Linear(bert.config.hidden_size, 2)

    def forward(self, texts: list[torch.Tensor]) -> torch.Tensor:
        """Takes token ids of any lengths. The code here may be any Python: only ``bert`` has to be a graph."""
        words = self.bert.get_input_embeddings()(pad_sequence(texts, batch_first=True))
        lengths = torch.tensor([PROMPT_LENGTH + len(text) for text in texts])
        batch = {
            "inputs_embeds": torch.cat([self.prompt.weight.expand(len(texts), -1, -1), words], 1),
            "attention_mask": torch.arange(lengths.max().item()) < lengths[:, None],
        }
        return self.head(self.bert(**batch).last_hidden_state[:, 0])


def made_up_batch(vocabulary: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Each text draws its tokens from one half of the vocabulary, and its label says which."""
    labels, half = torch.randint(2, (BATCH,)), vocabulary // 2
    lengths = torch.randint(4, 24, (BATCH,)).tolist()
    return [
        torch.randint(half, (length,)) + label * half for length, label in zip(lengths, labels, strict=True)
    ], labels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", help="such as ssh://me@server/cuda:0")
    parser.add_argument("--config", default="google-bert/bert-base-uncased", help="a hub name, or a folder here")
    parser.add_argument("--weights", help="a hub name, or a folder on the server; by default, the same as --config")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)

    config = AutoConfig.from_pretrained(args.config)
    with torch.device("meta"):
        bert = BertModel(config, add_pooling_layer=False)
    model = fxsplit.compile(
        Prompted(bert),
        devices=["cpu", args.device],
        pin={"prompt": "cpu", "bert": args.device, "head": "cpu"},
        weights={"bert": args.weights or args.config},
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    for step in range(args.steps):
        texts, labels = made_up_batch(config.vocab_size)
        loss = F.cross_entropy(model(texts), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
