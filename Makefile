PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

# MACE pins an e3nn that SevenNet refuses, so it lives in a folder that goes ahead of the environment.
WITH_MACE := PYTHONPATH=$(abspath $(VENV))/mace
# Each worker has a core, and BLAS threads would only wait for each other.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test lint bench bench-models gpu-check

# The main job: a convolution on a crystal, checked and timed.
run: $(VENV)/.run
	$(BIN)/gpuconv bench --peers e3nn

test: $(VENV)/.test $(VENV)/.mace
	GPUCONV_MODELS=sevennet,nequip $(PYTEST)
	GPUCONV_MODELS=mace $(WITH_MACE) $(PYTEST) tests/models

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p gpuconv -p tools
	$(BIN)/lint-imports

# The figures in docs/performance.md. It takes about half an hour, most of it in the peers.
bench: $(VENV)/.peers
	mkdir -p build
	$(BIN)/gpuconv bench --json --scaling --frameworks > build/mace.json
	$(BIN)/gpuconv bench --json --scaling $(addprefix --problem ,sevennet-0 sevennet-l3i5 nequip) > build/channelwise.json
	$(BIN)/gpuconv bench --json $(addprefix --problem ,diffdock tetris connected-128) > build/connected.json
	$(BIN)/python -m tools.plot docs/performance.svg $(addprefix build/,mace.json channelwise.json connected.json)
	$(BIN)/gpuconv bench $(addprefix --study ,widths degrees radial)
	$(BIN)/gpuconv bench --problem sevennet-0 $(addprefix --study ,radial large fusion)

# The figures in docs/models.md.
bench-models: $(VENV)/.mace
	$(BIN)/gpuconv bench $(addprefix --model ,7net-0 7net-l3i5 nequip)
	$(WITH_MACE) $(BIN)/gpuconv bench --model mace-medium --model mace-mpa --model mace-mh
	$(BIN)/gpuconv bench --model 7net-0 --atoms 20000 --no-stock

# Installs nothing: it needs a Python with CuPy, llvmlite and tqdm, and uses what else it finds (docs/testing.md).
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

# Only what the environment lacks, so that torch is not installed twice. MACE's wheel has a `tests` of its own.
$(VENV)/.mace: $(VENV)/.test
	rm -rf $(VENV)/mace
	$(PIP) --no-deps --target $(VENV)/mace mace-torch==0.3.17 e3nn==0.4.4 \
		configargparse gitdb GitPython h5py orjson prettytable python-hostlist smmap torch-ema
	rm -rf $(VENV)/mace/tests
	touch $@

$(VENV)/.peers: $(VENV)/.test
	$(PIP) -e '.[peers]'
	touch $@
