"""The package stays one that a newcomer can find their way in."""

import ast
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import cost_models
import fxsplit
from tests.support import TWO, report

PACKAGE = Path(fxsplit.__file__).parent
FILES = [*PACKAGE.rglob("*.py"), *Path(cost_models.__file__).parent.rglob("*.py")]


def repeated(names):
    return {name for name, count in Counter(names).items() if count > 1}


def test_only_files_with_the_same_role_have_the_same_name():
    assert repeated(file.stem for file in FILES) <= {"__init__", "__main__", "api"}


def test_no_class_name_means_two_things():
    nodes = (node for file in FILES for node in ast.walk(ast.parse(file.read_text())))
    assert not repeated(node.name for node in nodes if isinstance(node, ast.ClassDef))


def test_few_modules_lie_loose():
    assert len([file for file in PACKAGE.glob("*.py") if not file.name.startswith("__")]) <= 8


DEPTHS = []


@torch.library.custom_op("tests::note_depth", mutates_args=())
def note_depth(x: torch.Tensor) -> torch.Tensor:
    DEPTHS.append(sum(frame.filename.startswith(str(PACKAGE)) for frame in traceback.extract_stack()))
    return x.clone()


note_depth.register_fake(torch.empty_like)


class Noting(nn.Sequential):
    def forward(self, x):
        return super().forward(note_depth(x))


@torch.no_grad()
def test_a_warm_call_is_few_frames_deep_at_its_first_kernel():
    model = fxsplit.compile(Noting(nn.Linear(8, 8), nn.Linear(8, 8)), devices=TWO, split_at=[1], microbatches=1)
    for _ in range(2):
        model(torch.randn(4, 8, device="sim:0"))
    assert report(model)["mode"] == "graph"
    assert DEPTHS[-1] <= 12
