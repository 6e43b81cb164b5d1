import re
import subprocess
import sys

import pytest
import torch

NEEDS_CHECKED_INDICES = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="an embedding of fake tensors takes indices of any dtype"
)

NET = """
import torch
from torch import nn

import fxsplit

print("chatter")


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048))


def build():
    return nn.Sequential(*(Block() for _ in range(3)))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(16, 4)

    def forward(self, words, scale=1):
        return self.head(self.embed(words)) * scale


@fxsplit.compile(devices=["cuda:0", "cuda:1"])
class Decorated(Tokens):
    pass


class NeedsValues(Tokens):
    def __init__(self):
        super().__init__()
        self.rate = torch.linspace(0, 1, 3)[1].item()


class Branches(Tokens):
    def forward(self, words):
        hidden = self.embed(words)
        return self.head(hidden if hidden.sum() > 0 else -hidden)


def broken():
    raise KeyError("width")


instance = Tokens()
number = 3
"""
MLP = ("net.py:build", "--input", "4096x2048")
TWO = ("--devices", "t4,t4")
WEIGHT_BYTES = 6 * 4 * (2048 * 2048 + 2048)


@pytest.fixture(autouse=True)
def _net(tmp_path):
    (tmp_path / "net.py").write_text(NET)


def held(report, kind):
    return sum(device["memory_bytes"][kind] for device in report["devices"])


def test_help_shows_examples_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fxsplit", "explain", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "2x Titan Xp" in result.stdout
    assert "typer" in result.stderr
    assert " torch" not in result.stderr


def test_training_is_planned_and_the_faster_card_gets_more(explain):
    report = explain(*MLP, "--devices", "RTX 4090, rtx3090", "--json").report
    flops = {
        name: sum(each["flops"] for each in report["stages"] if each["device"] == name) for name in report["peak_bytes"]
    }
    assert flops["rtx4090:0"] > 1.5 * flops["rtx3090:0"]
    assert held(report, "weights") == held(report, "gradients") == WEIGHT_BYTES


def test_a_saved_plan_gives_the_same_report_and_takes_no_planning_flags(explain, tmp_path):
    first = explain(*MLP, *TWO, "--save", "plan.json", "--html", "plan.html")
    assert "Estimated" in first.out
    assert "<svg" in (tmp_path / "plan.html").read_text()
    assert explain("plan.json").out == first.out
    assert "--devices cannot change a saved plan" in explain("plan.json", *TWO).err


def test_the_verdict_comes_first_and_its_largest_batch_is_the_largest_that_fits(explain):
    flags = (*TWO, "--max-memory", "400MiB")
    verdict = " ".join(explain(*MLP, *flags).out.partition("\n\n")[0].split())
    largest = re.fullmatch(r"It fits, at [\d,]+ samples per second. The largest batch that fits is (.*)\.", verdict)[1]
    rows = int(largest.replace(",", ""))
    assert explain("net.py:build", "-i", f"{rows}x2048", *flags).code == 0
    refusal = explain("net.py:build", "-i", f"{int(1.05 * rows)}x2048", *flags).err
    again = re.search(r"It does not fit. The largest batch that fits is ([\d,]+)", refusal)[1]
    assert int(again.replace(",", "")) == pytest.approx(rows, rel=0.03)


def test_inference_in_another_dtype_holds_only_smaller_weights(explain):
    report = explain(*MLP, *TWO, "--inference", "--dtype", "BF16", "--json").report
    assert (held(report, "weights"), held(report, "gradients")) == (WEIGHT_BYTES // 2, 0)
    assert "bfloat16[4096, 2048]" in report["inputs"][0]


def test_cuts_and_costs_follow_the_flags(explain):
    flags = "--split-at 2 --microbatches 4 --optimizer sgd --recompute on --link 10GbE --max-memory 2GiB --json"
    report = explain(*MLP, *TWO, *flags.split()).report
    assert [stage["blocks"] for stage in report["stages"]] == [["0", "1"], ["2"]]
    assert (report["microbatches"], held(report, "optimizer"), report["stages"][0]["recompute"]) == (4, 0, True)
    assert report["cuts"][0]["transfer_s"] == pytest.approx(2 * 4096 * 2048 * 4 / 1e9, rel=0.05)
    assert [device["capacity_bytes"] for device in report["devices"]] == [2 << 30] * 2


def test_pins_and_blocks_hold_on_a_users_own_card(explain, tmp_path):
    (tmp_path / "mine.toml").write_text("[cards.mine]\nmemory_gib = 4\nmemory_gb_per_s = 100\nfloat32_tflops = 2")
    flags = "-d t4 -d mine --catalogue mine.toml --objective memory --pin 0=mine:0 --keep-together Block --json"
    report = explain(*MLP, *flags.split(), "--max-memory", "t4:0=1GiB").report
    assert report["stages"][0]["device"] == "mine:0"
    assert sorted(block for stage in report["stages"] for block in stage["blocks"]) == ["0", "1", "2"]


@pytest.mark.parametrize("name", ["Tokens", "instance", "Decorated", "NeedsValues"])
def test_a_model_is_an_instance_or_a_class_decorated_or_not(explain, name):
    report = explain(f"net.py:{name}", "--batch", "4", "--seq", "6", *TWO, "--json").report
    assert "int64[4, 6]" in report["inputs"][0]
    assert held(report, "weights") == 4 * (1600 + 68)


def test_a_model_that_branches_on_its_values_is_explained_as_eager(explain):
    report = explain("net.py:Branches", "-i", "4x6:long", *TWO, "--json").report
    assert report["mode"] == "eager"
    assert "net.py:" in " ".join(report["reasons"])


def test_a_module_in_a_package_takes_named_inputs(explain, tmp_path):
    (tmp_path / "explained").mkdir()
    (tmp_path / "net.py").rename(tmp_path / "explained" / "net.py")
    report = explain("explained.net:Tokens", "-i", "words=4x6:int64", "-i", "scale=1", *TWO, "--json").report
    assert report["inputs"] == ["words: int64[4, 6]", "scale: float32[1]"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("net.py:built -i 8x2048", "Did you mean build?"),
        ("net.py -i 8x2048", "net.py:NAME. Try Block, build"),
        ("nets.py:build -i 8x2048", "no file nets.py"),
        ("no_such_package.net:build -i 8x2048", "No module named 'no_such_package'"),
        ("net.py:broken -i 8x2048", "net.py:46. KeyError: 'width'"),
        ("net.py:number -i 8x2048", "torch.nn.Module"),
        ("torch.nn:Linear -i 8x2048", "in_features"),
        ("net.py:build", "--input"),
        ("net.py:build -i 8x17", "17"),
        pytest.param("net.py:Tokens -i 8x17", "8x128:int64", marks=NEEDS_CHECKED_INDICES),
        ("net.py:build -i 8by17", "8x3x224x224"),
        ("net.py:build -i 0x2048", "empty"),
        ("net.py:build -i 8x2048 --batch 8", "not both"),
        ("net.py:build -i 8x2048 -i 8x2048", "argument"),
        ("net.py:build -i 8x2048 -d rtx4O90", "rtx4090"),
        ("net.py:build -i 8x2048 --link nvlink", "t4 has no NVLink"),
        ("net.py:build -i 8x2048 --catalogue none.toml", "none.toml"),
        ("net.py:build -i 8x2048 --dtype flaot16", "float16"),
        ("net.py:build -i 8x2048 --dtype int8", "floating-point"),
        ("net.py:build -i 8x2048 --optimizer adamww", "adamw"),
        ("net.py:build -i 8x2048 --microbatches 0", "from 1 to"),
        ("net.py:build -i 8x2048 --split-at decoder", "decoder"),
        ("net.py:build -i 8x2048 --pin 0", "MODULE=DEVICE"),
        ("net.py:build -i 8x2048 --max-memory lots", "lots"),
        ("net.py:build -i 8x2048 --max-memory 1MiB", "MiB"),
        ("net.py:build -i 8x2048 --html none/plan.html", "no folder none"),
        ("net.py:build -i 8x2048 --generate 5", "transformers models that generate"),
        ("./none", "no file or folder ./none"),
        (".", "no config.json"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(explain, line, said):
    result = explain(*line.split(), *TWO)
    assert (result.code, result.out) == (1, "")
    assert said in result.err


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def build(:", "SyntaxError"),
        ("import sys\nsys.exit(3)", "net.py:2. SystemExit"),
        ("import nothing", "nothing"),
    ],
)
def test_a_file_that_cannot_be_imported_is_named(explain, tmp_path, source, said):
    (tmp_path / "net.py").write_text(source)
    assert said in explain(*MLP, *TWO).err
