# Each target sets up what it needs, in .venv. To use an environment of your own: make test VENV=path/to/it
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

.PHONY: test test-cuda lint demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

test-cuda: $(VENV)/.dev
	FXSPLIT_TEST_CUDA=1 $(BIN)/python -m pytest tests/test_cuda.py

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
