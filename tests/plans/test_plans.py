import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit.errors import FxsplitError
from fxsplit.plans import Plan, Weight, plan_file
from fxsplit.report import Report
from fxsplit.solve import Cost, DeviceSpec, Problem, SiteCosts, Solution, Stage, Value
from tests.report.samples import chain, streaming

FORMAT_1, SAMPLE = (Path(__file__).with_name(f"plan_format_{number}.json") for number in (1, 2))
STREAMING = SAMPLE.with_stem("plan_format_2_streaming")

COST = Cost(0.1 + 0.2, 1 / 3, 1e-5, 2e-6, Memory(1, 2, 3, 4, 5, 6, 2**53 + 1), Memory(weights=1))
PROBLEM = Problem(
    sites=(
        SiteCosts("embed", (COST, None), 10, "net.py:7"),
        SiteCosts("tête", (COST, Cost(0.5))),
        SiteCosts("embed@1", (COST, None)),
    ),
    values=(
        Value(None, (0,), 64, differentiable=False, label="int64[2, 4]"),
        Value(0, (1,), 256),
        Value(1, (2,), 256, split=False, returned=True),
    ),
    devices=(DeviceSpec("cuda:0", 2**60), DeviceSpec("t4:0", 2**34, estimated=True)),
    links=((SHARED_MEMORY, Link(1e-5, 1e10)), (Link(2e-5, 2e10), SHARED_MEMORY)),
    microbatches=2,
    ties=((0, 2),),
    home=0,
    task_s=1e-4,
    transfer_s=3e-5,
)
PLAN = Plan(
    model="Net",
    inputs=("tokens: int64[2, 4]",),
    objective="time",
    weights={"embed.weight": Weight((10, 8), "cuda:0"), "tête.scale": Weight((), "t4:0")},
    solution=Solution(PROBLEM, (Stage(0, (0,)), Stage(1, (1,), True), Stage(0, (2,))), 0.01, True, (1.5, None)),
    batch_size=2,
    mixing="mean at net.py:9",
)


def test_a_plan_comes_back_exactly(tmp_path):
    plan = replace(PLAN, eager='a "branch"\nat net.py:3')
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_format_1_stays_readable():
    assert Plan.load(FORMAT_1) == PLAN


def test_a_plan_of_format_1_for_inference_stays_one(tmp_path):
    (tmp_path / "plan.json").write_text(FORMAT_1.read_text().replace('"home": 0', '"home": 0, "training": false'))
    assert Plan.load(tmp_path / "plan.json").solution.problem == replace(PROBLEM, schedule="inference")


def test_format_2_stays_readable():
    assert Plan.load(SAMPLE).solution.problem == replace(PROBLEM, schedule="1f1b")


def test_a_plan_that_streams_stays_readable():
    assert Plan.load(STREAMING) == streaming(chain(cuts=(2,), layers=1, microbatches=2), [1, 2], 0.002)


def test_a_plan_with_shards_stays_readable():
    sample = SAMPLE.with_stem("plan_format_3")
    plan = Plan.load(sample)
    assert (plan.axis, plan.solution.problem.groups[0].devices) == ("samples", (0, 1))
    assert json.loads(plan.as_text())["problem"] == json.loads(sample.read_text())["problem"]


def test_a_weight_that_is_no_longer_streamed_by_its_stage_is_refused(tmp_path):
    (tmp_path / "mine.json").write_text(STREAMING.read_text().replace(', "streamed": true', ""))
    with pytest.raises(FxsplitError, match="disagree on what is streamed"):
        Plan.load(tmp_path / "mine.json")


def test_a_pickled_plan_names_none_of_the_planners_classes():
    data = pickle.dumps(PLAN)
    assert pickle.loads(data) == PLAN
    assert b"fxsplit.solve" not in data
    assert b"cost_models" not in data


def test_the_stages_come_first_and_by_name(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    document = json.loads((tmp_path / "plan.json").read_text())
    assert document["format"] == 3
    assert document["stages"][1] == {"device": "t4:0", "sites": ["tête"], "recompute": True}
    assert list(document).index("stages") < list(document).index("problem")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_saved_again_by_another_editor_is_the_same_plan(tmp_path, encoding):
    text = json.dumps(json.loads(SAMPLE.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "plan.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Plan.load(tmp_path / "plan.json") == Plan.load(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"format": 2', '"format": 4', "format 4.*newer"),
        ('"1f1b"', '"zigzag"', "schedule"),
        ('"format": 2', '"format": "2"', "damaged"),
        ('"format": 2,', "", "not a saved plan"),
        ('"weights": {\n', '"weights": {{\n', "not JSON.*line"),
        ('"stages"', '"stage"', "'stages' is missing"),
        ('"model": "Net",', "", "model: Field required"),
        ('"recompute"', '"recomputed"', "recomputed: Unexpected field"),
        ('"gap": 0.01', '"gap": NaN', "NaN"),
        ('"size_bytes": 64', '"size_bytes": -64', "-64"),
        ('"size_bytes": 64', '"size_bytes": "many"', "values.0.size_bytes"),
        ('"embed@1"\n', '"other"\n', "site 'other'"),
        ('"embed@1"\n', '"embed"\n', "'embed' is in 2 stages"),
        ('"name": "embed@1"', '"name": "embed"', "two sites"),
        ('"device": "cuda:0",', '"device": "t4:0",', "may not run on t4:0"),
        ('"device": "cuda:0",', '"device": "cuda:1",', "device 'cuda:1'"),
        ('"device": "cuda:0"}', '"device": "cuda:1"}', "'embed.weight' is on cuda:1"),
        ('"producer": 0', '"producer": 2', "later stage"),
        ('"producer": 0', '"producer": 3', "does not exist"),
        ('"microbatches": 2', '"microbatches": 0', "micro-batches"),
        ('"microbatches": 2', '"microbatches": 1000000000', "micro-batches"),
        ("10000000000.0", "0", "no bandwidth"),
        ('"time"', '"fast"', "objective"),
    ],
)
def test_a_damaged_or_newer_plan_is_refused_by_name(tmp_path, old, new, said):
    (tmp_path / "mine.json").write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(FxsplitError, match=f"mine.json.*{said}"):
        Plan.load(tmp_path / "mine.json")


def test_a_stage_that_was_moved_without_its_weights_is_refused(tmp_path):
    (tmp_path / "mine.json").write_text(SAMPLE.read_text().replace('"device": "t4:0",', '"device": "cuda:0",'))
    with pytest.raises(FxsplitError, match="'tête' runs on cuda:0, but its weights are on t4:0"):
        Plan.load(tmp_path / "mine.json")


@pytest.mark.parametrize("data", [b"", b"[]", b"\x80\x04\x95", b"[" * 100_000], ids=["empty", "list", "pickle", "deep"])
def test_another_kind_of_file_is_refused(tmp_path, data):
    (tmp_path / "mine.json").write_bytes(data)
    with pytest.raises(FxsplitError, match=r"mine\.json.*not"):
        Plan.load(tmp_path / "mine.json")


def test_a_file_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(plan_file, "MAX_FILE_BYTES", 100)
    with pytest.raises(FxsplitError, match="limit"):
        Plan.load(SAMPLE)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FxsplitError, match=r"none\.json: No such file"):
        Plan.load(tmp_path / "none.json")
    with pytest.raises(FxsplitError, match=r"none/plan\.json: No such file"):
        PLAN.save(tmp_path / "none" / "plan.json")


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


@settings(max_examples=150)
@given(st.data())
def test_any_one_change_is_either_refused_or_can_be_explained(tmp_path_factory, data):
    sample = data.draw(st.sampled_from([FORMAT_1, SAMPLE, STREAMING]))
    document, path = json.loads(sample.read_text()), tmp_path_factory.getbasetemp() / "changed.json"
    parent, key = data.draw(st.sampled_from(list(places(document))))
    parent[key] = data.draw(st.sampled_from([..., None, 0, 7, 0.5, "", [], {}, [[]], True]))
    if parent[key] is ...:
        del parent[key]
    path.write_text(json.dumps(document))
    try:
        report = Report(Plan.load(path))
    except FxsplitError:
        return
    assert "Bubble" in str(report)
    assert "<svg" in report._repr_html_()
