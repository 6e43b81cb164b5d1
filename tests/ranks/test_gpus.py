"""Which GPU each rank takes, under each way to launch a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fxsplit import FxsplitError
from fxsplit.ranks.gpus import GpuView, assign_gpus

HERE, THERE = tuple("abcd"), tuple("efgh")


@pytest.mark.parametrize(
    ("views", "indices"),
    [
        pytest.param([GpuView(HERE, local_rank=rank) for rank in (1, 0, 3)], [1, 0, 3], id="torchrun"),
        pytest.param([GpuView(HERE)] * 3, [0, 1, 2], id="mp.spawn"),
        pytest.param([GpuView(HERE), GpuView(THERE)] * 2, [0, 0, 1, 1], id="srun, round the nodes"),
        pytest.param([GpuView((uuid,), local_rank=rank) for rank, uuid in enumerate(HERE)], [0] * 4, id="one each"),
        pytest.param([GpuView(HERE, 3, 0), GpuView(HERE, 0, 1)], [3, 0], id="set_device"),
        pytest.param([GpuView(HERE, local_rank=rank) for rank in (0, 1, 0, 1)], [0, 1, 2, 3], id="two torchruns"),
    ],
)
def test_each_rank_gets_its_own_gpu(views, indices):
    assert assign_gpus(views) == indices


@pytest.mark.parametrize(
    "views", [[GpuView(("a",), local_rank=rank) for rank in (0, 1)], [GpuView(HERE)] * 5, [GpuView(("a",))] * 2]
)
def test_more_ranks_than_gpus_are_refused(views):
    with pytest.raises(FxsplitError, match=rf"Ranks 0 and {len(views) - 1} would share a GPU: {len(views)} ranks"):
        assign_gpus(views)


@given(st.lists(st.tuples(st.sampled_from([HERE, THERE]), st.integers(0, 3), st.none() | st.integers(0, 7))))
def test_ranks_are_refused_only_if_a_node_has_too_few_gpus_and_never_share_one(ranks):
    views = [GpuView(*each) for each in ranks]
    if any(sum(view.uuids == node for view in views) > len(node) for node in (HERE, THERE)):
        with pytest.raises(FxsplitError):
            assign_gpus(views)
    else:
        assert len({view.uuids[index] for view, index in zip(views, assign_gpus(views), strict=True)}) == len(views)
