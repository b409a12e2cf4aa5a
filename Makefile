# Each target sets up .venv first, and rebuilds the kernels when their sources change.
PYTHON ?= python$(shell cat .python-version)
TORCH ?= torch==2.15.0
BIN := .venv/bin

# A machine without a GPU need not wait for the CUDA kernels.
PYG_KNN_CPU_ONLY ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 0 || echo 1)

.PHONY: demo test lint benchmark wheel

demo: .venv/built
	$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)") $(ARGS)

test: .venv/built
	$(BIN)/pytest -q $(ARGS)

lint: .venv/built
	$(BIN)/pip install -q --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*/*

benchmark: .venv/built
	$(BIN)/pip install -q --group benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# An sdist, and from it a wheel, with CUDA even where there is no GPU.
wheel: .venv/ready
	$(BIN)/pip install -q build
	$(BIN)/python -m build

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install "$(TORCH)"
	touch $@

.venv/built: .venv/ready setup.py pyproject.toml $(wildcard csrc/*/*)
	PYG_KNN_CPU_ONLY=$(PYG_KNN_CPU_ONLY) $(BIN)/pip install -e . --group test
	touch $@
