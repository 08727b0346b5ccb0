PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint setup

demo: setup
	$(BIN)/onward demo

test: setup
	$(BIN)/pytest -q -n 3 --dist worksteal -m "not slow"

test-all: setup
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
