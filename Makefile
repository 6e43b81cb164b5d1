# Each target sets up what it needs, in .venv. To use an environment of your own: make test VENV=path/to/it
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
OLDEST ?= build/oldest
NEWEST ?= build/newest
PYTEST_ARGS ?= -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: test test-cuda test-oldest test-newest lint demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

test-cuda: $(VENV)/.dev
	FXSPLIT_TEST_CUDA=1 $(BIN)/python -m pytest tests/test_cuda.py tests/ranks/test_cuda_ranks.py

# The tests again, in an environment of their own, where each "name>=version" of pyproject.toml is "name==version".
test-oldest: | $(OLDEST)/bin/python
	grep -oE '"[A-Za-z0-9_.-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest $(PYTEST_ARGS)

# The same on the newest supported Python, with the latest release of each package. To name it: make test-newest PYTHON=path
test-newest: PYTHON = python3.14
test-newest: | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.huggingface
	$(BIN)/python examples/demo.py

$(VENV)/.dev $(VENV)/.huggingface: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python $(OLDEST)/bin/python $(NEWEST)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*
