import pytest

from fxsplit.solve import solver
from fxsplit.solve.offloading import Offloader
from tests.integrations.conftest import fresh_accelerate  # noqa: F401


@pytest.fixture
def streaming_everything(monkeypatch):
    """With ``offload=True``, plans stream all that they can, however small the model is."""
    plan = solver._plan

    def leanest(problems, goal, singles, deadline):
        if not goal.offload:
            return plan(problems, goal, singles, deadline)
        return Offloader(problems, goal, deadline, solver._leanest).leanest()

    monkeypatch.setattr(solver, "_plan", leanest)
    monkeypatch.setattr(solver, "_or_offloaded", lambda best, *_: best)
