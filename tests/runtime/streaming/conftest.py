import pytest

from fxsplit import solve
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.leanest import leanest
from tests.integrations.conftest import fresh_accelerate  # noqa: F401


@pytest.fixture
def streaming_everything(monkeypatch):
    """With ``offload=True``, plans stream all that they can, however small the model is."""
    usual = solve.solve

    def streaming(problems, goal):
        if goal.offload and (found := leanest(problems, goal, Deadline(goal.time_limit_s))).fits:
            return solve.Solution(found.problem, found.stages)
        return usual(problems, goal)

    monkeypatch.setattr(solve, "solve", streaming)
