PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Each worker would otherwise compile the library anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmarks

demo: .venv/library
	$(BIN)/sverl demo

test: .venv/development
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make benchmarks ARGS="--quick --agents path/to/agents"
benchmarks: .venv/benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/library: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Box2D is built from source, by swig. pip's isolated builds cannot run the swig that pip installs.
.venv/box2d: constraints.txt | $(BIN)/python
	$(INSTALL) swig setuptools
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation box2d-py
	touch $@

.venv/development: pyproject.toml .venv/box2d
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/library

.venv/benchmarks: .venv/development
	$(INSTALL) --editable ".[benchmarks]"
	touch $@
