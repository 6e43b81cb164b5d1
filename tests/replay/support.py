import torch

from fxsplit.replay.recording import Recording
from tests import zoo

LONG = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0, "use_cache": True}


def count_replays(monkeypatch):
    """A list that gets an item for each step that a recording runs from now on."""
    replays, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *args: replays.append(None) or run(*args))
    return replays


def assert_same_answer(model, reference, rows, length, device="cpu", **settings):
    """For a batch that is padded on the left, and from one seed."""
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    prompt, answers = {"input_ids": zoo.tokens(rows, length).to(device), "attention_mask": mask.to(device)}, []
    for each in (model, reference):
        torch.manual_seed(length)
        answers.append(each.generate(**prompt, **LONG | settings).tolist())
    assert answers[0] == answers[1]
