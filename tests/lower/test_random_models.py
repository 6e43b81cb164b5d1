import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import simdev
from tests.random_models import MIXING, SEPARATE, WIDTH, models
from tests.support import THREE, assert_same_step, report, split

pytestmark = pytest.mark.filterwarnings("ignore:.*(mix samples|nothing to run)")
DEVICES = st.sampled_from([THREE, ["cpu:0", "cpu:1", "cpu:2"], ["sim:1", "cpu", "sim:0"]])


def check(model, reference, rows):
    for count in rows:
        assert_same_step(model, reference, torch.randn(count, WIDTH))
        assert report(model)["mode"] == "graph"


@settings(max_examples=15)
@given(models(SEPARATE), DEVICES, st.integers(1, 4), st.booleans())
def test_any_cut_of_any_graph_gives_the_unsplit_results(drawn, devices, count, recompute):
    model, cuts = drawn
    check(*split(model, devices, split_at=cuts, microbatches=count, recompute=recompute), rows=[5, 6])


@settings(max_examples=15)
@given(models(SEPARATE + 2 * MIXING), DEVICES, st.integers(2, 6))
def test_a_forced_count_is_exact_across_ops_that_mix_samples(drawn, devices, count):
    model, cuts = drawn
    check(*split(model, devices, split_at=cuts, microbatches=count), rows=[WIDTH, 4])


@settings(max_examples=8)
@given(models(SEPARATE + MIXING))
def test_the_automatic_count_is_exact_across_ops_that_mix_samples(drawn):
    for index in range(3):
        simdev.set_device(index, slowdown=100)
    model, cuts = drawn
    check(*split(model, THREE, split_at=cuts), rows=[512])
