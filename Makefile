PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: run test lint bench gpu-check

# The main job: a convolution on a crystal, checked and timed.
run: $(VENV)/.run
	$(BIN)/gpuconv bench --peers e3nn

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p gpuconv -p tools
	$(BIN)/lint-imports

# The figures in docs/performance.md. Compiling the peers takes about half an hour.
bench: $(VENV)/.peers
	$(BIN)/gpuconv bench --scaling $(addprefix --problem ,mace-large sevennet-0 sevennet-l3i5 nequip)

# Installs nothing: it needs a Python with CuPy, llvmlite, tqdm, torch, e3nn, pytest and pytest-xdist.
gpu-check:
	$(if $(wildcard $(VENV)/.test),$(BIN)/python,$(PYTHON)) -m tools.gpu_check $(ARGS)

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e '.[structures]'
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(PIP) torch==2.13.0
	$(PIP) -e '.[test,cuda13]'
	touch $@

$(VENV)/.peers: $(VENV)/.test
	$(PIP) -e '.[peers]'
	touch $@
