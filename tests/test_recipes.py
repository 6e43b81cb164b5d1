import re
from pathlib import Path

import pytest

from tests.recipes import recipes

#: Every recipe on these pages must be run.
PAGES = ["huggingface.md", "libraries.md", "torch-compile.md"]


@pytest.mark.parametrize("page", PAGES)
def test_some_test_runs_each_recipe(page):
    tests = "".join(file.read_text() for file in Path(__file__).parent.rglob("test_*.py"))
    assert recipes(page).keys() == set(re.findall(rf'run_recipe\(\s*"{page}",\s*"([^"]+)"', tests))
