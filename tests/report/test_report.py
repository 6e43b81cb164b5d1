import json
import subprocess
import sys
from dataclasses import replace

import pytest

from fxsplit.plans import LastCall
from fxsplit.report import Report
from fxsplit.report.quantities import duration, size
from tests.report.samples import MIB, chain, with_problem, with_sites


def figures(plan, last_call=None):
    return Report(plan, last_call).to_dict()


def reasons(plan, last_call=None):
    return " ".join(figures(plan, last_call)["reasons"])


def test_a_balanced_pipeline_has_the_textbook_step_and_bubble():
    report = figures(chain(microbatches=4))
    assert report["step_time_s"] == pytest.approx(0.096 * (4 + 1) / 4)
    assert report["bubble"] == pytest.approx(1 / 5)
    assert report["speedup_over_one_device"] == pytest.approx(1.6)
    assert report["speedup_over_even_split"] == pytest.approx(1)
    assert (report["mode"], report["microbatches"], report["gap"]) == ("graph", 4, 0.004)
    assert json.loads(json.dumps(report, allow_nan=False)) == report


@pytest.mark.parametrize(
    ("capacity_mib", "verdict"),
    [
        (1000, "faster: 8 samples would fit, and run at about 1.8 times"),
        (90, "faster: 2 samples would fit, and run at about 1.3 times"),
        (46, "faster, but even 2 samples would not fit"),
    ],
)
def test_a_batch_of_one_is_told_what_a_larger_one_would_gain(capacity_mib, verdict):
    assert verdict in reasons(chain(microbatches=1, batch_size=1, capacity=capacity_mib * MIB))


def test_a_stage_has_its_modules_work_and_memory_by_kind():
    stage = figures(chain(cuts=(6,)))["stages"][1]
    assert (stage["device"], stage["flops"], stage["time_s"]) == ("card:1", 10**10, pytest.approx(0.12))
    assert stage["modules"][:2] == ["encoder.layer.1.mlp.up", "encoder.layer.1.mlp.down"]
    assert stage["blocks"] == ["encoder.layer.1.mlp", "encoder.layer.2", "encoder.layer.3"]
    in_mib = {kind: size_bytes / MIB for kind, size_bytes in stage["memory_bytes"].items() if size_bytes}
    assert in_mib == {"weights": 10, "gradients": 10, "optimizer": 20, "activations": 30, "temporary": 1}


def test_peak_bytes_has_only_the_devices_in_use():
    peak_bytes = figures(chain(slowdowns=(1, 9, 1), on=(0, 2), microbatches=2))["peak_bytes"]
    assert peak_bytes == {"card:0": 57 * MIB, "card:2": 57 * MIB}


def test_a_cut_has_its_line_its_tensors_and_their_time_there_and_back():
    (cut,) = figures(chain(link_s=0.001))["cuts"]
    assert (cut["module"], cut["source"]) == ("encoder.layer.2", "/home/me/net.py:10")
    assert cut["tensors"] == [{"label": "float32[8, 32768]", "size_bytes": MIB, "from_stage": 0}]
    assert cut["transfer_s"] == pytest.approx(0.002)


def test_moving_a_cut_costs_what_the_plan_with_that_cut_would_take():
    (cut,) = figures(chain(cuts=(6,)))["cuts"]
    for move, at in (("earlier", 5), ("later", 7)):
        assert cut[move]["step_time_s"] == pytest.approx(0.003 * (4 * (16 - at) + at))
    assert cut["later"]["modules"] == ["encoder.layer.1.mlp.up"]


def test_a_cut_moves_past_modules_that_do_no_arithmetic():
    (cut,) = figures(with_sites(chain(), {8: {"flops": 0}}))["cuts"]
    assert len(cut["later"]["modules"]) == 2


def test_a_cut_that_a_tie_a_pin_or_memory_holds_in_place_says_so():
    plan = chain(capacity=60 * MIB)
    assert "no room" in str(Report(plan))
    cost = plan.solution.problem.sites[7].costs[0]
    (cut,) = figures(with_problem(with_sites(plan, {7: {"costs": (cost, None)}}), ties=((8, 15),)))["cuts"]
    assert cut["earlier"] is cut["later"] is None


def test_unequal_devices_beat_the_even_split():
    report = figures(chain(cuts=(12,), slowdowns=(1, 3)))
    assert report["speedup_over_even_split"] == pytest.approx((4 * 24 + 8) / (5 * 12))


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        (chain(cuts=(4,)), "bottleneck is card:1, which computes for 144 ms"),
        (chain(link_s=0.5), "bottleneck is the link from card:0 to card:1"),
        (with_problem(chain(), task_s=0.02), "bottleneck is Python, which issues ops for 320 ms"),
        (chain(link_s=0.5), "One device is better for speed: card:0 alone takes 192 ms"),
        (chain(microbatches=1), "during which the devices take turns for 192 ms"),
        (chain(eager="a hook (/env/site-packages/peft/lora.py:3)"), "a hook (peft/lora.py:3)"),
        (chain(cuts=(), link_s=0.5), "One device is better"),
        (chain(slowdowns=(1, 1, 9), on=(0, 1)), "Left out: card:2. It computes 9.0 times as slowly as card:0"),
        (chain(cuts=(), slowdowns=(1, 1, 1), link_s=0.5), "Left out: card:1, card:2. Moving 8 modules"),
        (chain(capacity=15 * MIB), "No single device can hold the model"),
        (chain(capacity=60 * MIB), "One device can hold the weights"),
        (chain(capacity=50 * MIB), "does not fit: it needs 57.0 MiB of the 50.0 MiB on card:1"),
        (chain(microbatches=1, batch_size=1), "size 1, or one that cannot be divided, a split gains memory"),
        (chain(mixing="batch_norm at net.py:4"), "cannot be kept apart throughout: batch_norm at net.py:4."),
        (chain(eager="a branch at net.py:9"), "eagerly, not as a graph: a branch at net.py:9."),
        (chain(objective="memory"), "It takes 57.0 MiB of the 0.98 GiB on card:1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reason_is_given_only_where_it_holds(plan, said):
    assert said in reasons(plan)
    assert said not in reasons(chain())


def test_recomputation_and_a_time_limit_are_reported():
    plan = chain()
    first, second = plan.solution.stages
    solution = replace(plan.solution, stages=(replace(first, recompute=True), second), timed_out=True)
    said = reasons(replace(plan, solution=solution))
    assert "1 of 2 stages. That saves 16.0 MiB and costs 32.0 ms" in said
    assert "time limit" in said


def test_the_last_call_overrides_the_plans_mode_and_microbatches():
    call = LastCall("eager", 1, "a hook on encoder", ("encoder.layer.0", "encoder.layer.1"))
    report = figures(chain(), call)
    assert (report["mode"], report["microbatches"]) == ("eager", 1)
    assert report["stages"] == figures(chain())["stages"]
    assert all(words in reasons(chain(), call) for words in ("a hook on encoder", "encoder.layer.1", "are for 4"))


def test_the_text_fits_80_columns_and_keeps_names_as_text():
    names = {0: {"name": "[red]first\x1b[2J"}, 8: {"name": "x" * 200, "source": "y" * 200 + ".py:1"}}
    text = str(Report(with_sites(chain(model="M" * 100), names)))
    assert max(map(len, text.splitlines())) <= 80
    assert "[red]first" in text
    assert "\x1b" not in text
    assert all(word in text for word in ("Bubble", "Transfer", "Memory", "Estimated", "FLOPs"))


def test_the_text_of_a_large_plan_stays_short():
    plan = chain(cuts=range(80, 1600, 80), layers=400, slowdowns=(1,) * 8, capacity=4000 * MIB)
    assert len(str(Report(plan)).splitlines()) <= 70


def test_figures_have_three_digits():
    assert [duration(each) for each in (0, 4e-6, 0.0123456, 0.9996, 75)] == [
        "0",
        "4.00 us",
        "12.3 ms",
        "1.00 s",
        "75.0 s",
    ]
    assert [size(each) for each in (12, 1536, 300 * MIB)] == ["12 B", "1.50 KiB", "300 MiB"]


def test_a_report_needs_no_torch():
    code = "import sys, fxsplit.report; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
