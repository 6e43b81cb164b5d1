import re
from pathlib import Path

from torch import nn

from cost_models.actions import Backward, Forward, Send, WeightGradients
from fxsplit import solve
from tests.recipes import DOCS, run_recipe
from tests.support import report

PACKAGE = Path(__file__).parents[1] / "fxsplit"
SHARED_STATE = re.compile(
    r"threading\.local|(?<!def )\b(patched|with_patches)\(|register_optimizer_step_\w+\("
    r"|register_module_\w+\(|register_at_fork|atexit\.register|sys\.settrace|gc\.disable"
)


def test_the_docs_list_each_file_that_patches_the_process_or_has_state_for_each_thread():
    files = {str(each.relative_to(PACKAGE)) for each in PACKAGE.rglob("*.py") if SHARED_STATE.search(each.read_text())}
    listed = (DOCS / "internals.md").read_text().partition("## What is changed for the whole process")[2]
    assert files
    assert {file for file in files if f"`{file}`" not in listed} == set()


def test_the_worked_example_runs_as_it_is_described():
    model = run_recipe("internals.md", "One call, from Python to kernels", nn=nn)["model"]
    solution = model._fxsplit.plan.solution
    actions = solve.evaluate(solution.problem, solution.stages).schedule.actions
    assert report(model)["mode"] == "graph"
    assert [site.name for site in solution.problem.sites] == ["up", "down"]
    second = [type(each) for each in actions if each.stage == 1]
    assert second == [Forward, Send] * 2 + [Backward, Send, WeightGradients] * 2
