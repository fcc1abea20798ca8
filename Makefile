PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint check-wheel

demo: .venv/.installed
	$(BIN)/torchcorn demo

# One thread a worker: torch's threads spin while they wait, so oversubscribed tests crawl.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

check-wheel: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python tools/check_install.py wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

# tf_keras writes the tests' Keras 2 files. With its dependencies, it would put a second TensorFlow over the first.
.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	$(BIN)/python -m pip install --no-deps tf_keras
	touch $@ .venv/.installed
