PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Threads that spin while they wait would starve the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile
KERNEL_SOURCES := $(wildcard fp8bridge/kernels/csrc/*)

.PHONY: demo test sweep lint matrix bench gpu

demo: $(VENV)/installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed
	$(PYTEST) -m "not upstream and not sweep"

sweep: $(VENV)/installed
	$(PYTEST) -m sweep

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

matrix: $(VENV)/installed
	$(PYTEST) --stack pinned tests/upstream
	$(BIN)/nox $(NOX_ARGS)

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py

# Installs nothing: it runs on the packages that a GPU machine already has.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA GPU')"
	$(PYTHON) -m pytest -m gpu $(PYTEST_ARGS)
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/run.py

$(VENV)/installed: stacks.py patches/tested_versions.py pyproject.toml setup.py $(KERNEL_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python stacks.py pinned -e ".[torchao,export,plot,examples,dev]"
	touch $@
