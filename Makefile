PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed
# One process more than two cores, since tests of hangs and pauses mostly sleep.
PYTEST = $(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

.PHONY: run test test-slow test-all test-gpu lint bench install

run: $(INSTALLED)
	$(BIN)/python -m dlprof -m loader.num_workers=0,2 $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not exhaustive' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m 'slow and not exhaustive' $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch finds no CUDA device"'
	DLPROF_TEST_GPU=1 $(BIN)/python -m pytest --numprocesses=4 tests/gpu -k 'not own_loop'
	DLPROF_TEST_GPU=1 $(BIN)/python -m pytest tests/gpu -k own_loop  # gains need the GPU to themselves
	$(BIN)/python scripts/bench.py verdicts

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)-bench
	$(BIN)/python scripts/bench.py $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

$(INSTALLED)-bench: $(INSTALLED)
	$(BIN)/python -m pip install --editable '.[bench]'
	touch $@
