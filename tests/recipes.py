"""Runs the docs' recipes as they are written, so that none goes stale."""

import builtins
import functools
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import torch
from markdown_it import MarkdownIt

import fxsplit

DOCS = Path(__file__).parents[1] / "docs"
#: A recipe may use these libraries' names without importing them.
LIBRARIES = ("transformers", "peft", "trl", "diffusers", "accelerate", "sentence_transformers")


def recipes(page):
    """The Python of each section of a page, by its heading, with blank lines in place of the rest of the page."""
    found, heading = {}, None
    tokens = MarkdownIt().parse((DOCS / page).read_text())
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "heading_open":
            heading = following.content
        elif token.type == "fence" and token.info == "python":
            code = found.get(heading, "")
            found[heading] = code + "\n" * (token.map[0] + 1 - code.count("\n")) + token.content
    return found


def run_recipe(page, heading, /, *, split=True, **names):
    """Run a section on simulated devices, and return its variables. ``names`` are those that it takes as given.

    Small models would fit on one device, so ``fxsplit.compile`` is told to balance their memory. Without ``split``, it
    does nothing, which gives the oracle.
    """
    code = re.sub(r"\bcuda\b", "sim", recipes(page)[heading])
    spread = functools.partial(fxsplit.compile, objective="memory") if split else _unchanged
    product = SimpleNamespace(**{name: getattr(fxsplit, name) for name in fxsplit.__all__} | {"compile": spread})
    variables = {
        "__builtins__": _Names(vars(builtins)),
        "__name__": "recipe",
        "torch": torch,
        "fxsplit": product,
    } | names
    torch.manual_seed(0)
    exec(compile(code, DOCS / page, "exec"), variables)
    return variables


def _unchanged(model=None, **_):
    return _unchanged if model is None else model


class _Names(dict):
    def __missing__(self, name):
        for library in map(importlib.import_module, LIBRARIES):
            if hasattr(library, name):
                return getattr(library, name)
        raise KeyError(name)
