PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all differential benchmarks lint setup

demo: setup
	$(BIN)/onward demo

test: setup
	$(BIN)/pytest -q -n 3 --dist worksteal -m "not slow"

test-all: setup .venv/installed-for-all
	$(BIN)/pytest -q -n 2 --dist worksteal
	PYTHONPATH=$(CURDIR)/.venv/transformers-4 $(BIN)/pytest -q -n 2 -p no:huggingface_hub tests/test_attach.py -k "transformers or trainer"

FIRST ?= 0
COUNT ?= 200

differential: setup
	cd tests && OMP_NUM_THREADS=1 ../$(BIN)/python -m differential $(FIRST) $(COUNT)

BENCHMARKS := step_cost attached two_ranks checkpoint_cost recovery useful_share fault_table growth recipe_speed large_inputs recipe_scale tricks

benchmarks: setup
	@for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || exit; done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps timm  # its optimizers need no torchvision
	touch $@

.venv/installed-for-all: .venv/installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --constraint constraints.txt deepspeed wandb mlflow-skinny
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/transformers-4 'transformers<5' 'huggingface-hub<1' 'tokenizers<0.23' 'datasets<4.5'
	touch $@
