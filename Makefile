PYTHON ?= python3
VENV ?= .venv
RESULTS ?= gpu-results.jsonl
BIN := $(VENV)/bin
# Threads that spin while they wait would starve the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile
# The tests start many Pythons, and each would compile torch's and transformers' source again.
unexport PYTHONDONTWRITEBYTECODE
KERNEL_SOURCES := $(wildcard fp8bridge/kernels/csrc/*)

.PHONY: demo test sweep launchers lint matrix bench gpu gpu-rehearsal

demo: $(VENV)/installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed
	$(PYTEST) -m "not upstream and not sweep and not launchers"

sweep: $(VENV)/installed
	$(PYTEST) -m sweep $(SWEEP_ARGS)

launchers: $(VENV)/launchers/installed
	PYTHONPATH=$(abspath $(VENV))/launchers $(PYTEST) -m launchers tests/launchers tests/upstream/test_patches.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

matrix: $(VENV)/installed
	$(PYTEST) --stack pinned tests/upstream
	$(BIN)/nox $(NOX_ARGS)

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py

# These two install nothing: they run on the packages that PYTHON already has.
gpu:
	$(PYTHON) benchmarks/gpu_stages.py $(STAGES) --results $(RESULTS)

gpu-rehearsal:
	$(PYTHON) benchmarks/gpu_stages.py $(STAGES) --results build/gpu-rehearsal.jsonl --rehearse

$(VENV)/installed: stacks.py patches/tested_versions.py pyproject.toml setup.py $(KERNEL_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python stacks.py pinned -e ".[torchao,export,plot,examples,dev]"
	touch $@

# In a folder of their own, because other packages change their ways once these can be imported.
$(VENV)/launchers/installed: $(VENV)/installed
	$(BIN)/python stacks.py --launchers $(@D)
	touch $@
