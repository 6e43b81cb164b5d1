import json
import sys
from dataclasses import dataclass

import pytest

from fxsplit.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def report(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    """Runs ``fxsplit explain`` in this process and an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(["explain", *words])
        return Result(ending.value.code, *capsys.readouterr())

    return run
