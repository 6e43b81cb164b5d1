import re

import pytest

from fxsplit.report import Report
from tests.report.samples import MIB, chain, streaming


def on_one_device(sites, load_s, **fields):
    """16 sites, which compute for 4 ms each."""
    return Report(streaming(chain(cuts=(), slowdowns=(1,), microbatches=1), sites, load_s, **fields))


def test_loads_that_are_shorter_than_the_work_before_them_are_hidden():
    report = on_one_device([4, 8, 12], load_s=0.01)
    figures = report.to_dict()
    assert figures["step_time_s"] == pytest.approx(0.064)
    assert figures["stages"][0]["streamed"] == [f"encoder.layer.{layer}.attention.query" for layer in (1, 2, 3)]
    assert figures["offload"]["hidden"] == 1
    assert re.search(r"card:0 +13.0 MiB +3.00 MiB +2.00 MiB +30.0 ms +0 +100%", str(report))
    assert (report._repr_html_().count("<title>Loading"), report._repr_html_().count('class="wait')) == (3, 0)


def test_a_device_that_waits_for_every_load_is_idle_and_its_link_is_the_bottleneck():
    report = on_one_device(range(16), load_s=0.01)
    figures = report.to_dict()
    assert figures["step_time_s"] == pytest.approx(0.164)
    assert figures["bubble"] == pytest.approx(0.1 / 0.164)
    assert figures["offload"]["hidden"] == pytest.approx(0.06 / 0.16)
    assert figures["bottleneck"]["name"] == "the host to card:0"
    assert "waits for weights for 61% of the step" in " ".join(figures["reasons"])
    assert report._repr_html_().count('class="wait') == 16


def test_what_the_host_has_no_room_for_stays_in_its_files():
    offload = on_one_device(range(8), load_s=0.001, host_bytes=3 * MIB).to_dict()["offload"]
    assert (offload["host_bytes"], offload["file_bytes"]) == (3 * MIB, 5 * MIB)


def test_a_plan_that_streams_nothing_says_nothing_of_it():
    report = Report(chain())
    assert report.to_dict()["offload"] is None
    assert "Streamed" not in str(report) + report._repr_html_()
