# `make run ARGS="MODEL --draft MODEL"` and `make test ARGS="-k name"` pass ARGS on.
VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

# The kernels are compiled by the install, so a change to them installs again.
INSTALL_INPUTS := pyproject.toml constraints.txt $(wildcard setup.py engine/paceline_engine/native/* engine/paceline_engine/native/*/*)
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

# .tools holds programs for the slow tests; see .ci/run.
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/grpcurl/bin:$(PATH)

.PHONY: run install test test-triton test-slow test-all test-deploy benchmark benchmark-avx2 lint format stubs monitoring

# The tests start hundreds of interpreters, each of which would otherwise compile the sources again.
test test-triton test-slow test-all test-deploy: export PYTHONDONTWRITEBYTECODE :=

# By default xdist starts the files with the fewest tests last, and in the slow tier those take the longest.
# The time limit only turns a hang into a failure. It allows for a build that gets a part of one core.
SHARING_THE_CORES := --numprocesses 2 --dist loadfile --no-loadscope-reorder --timeout 900
# ARGS may select no test of one pass, for which pytest's status is 5.
UNLESS_NONE_MATCH = $(if $(ARGS),|| [ $$? = 5 ])

run: $(VENV)/.installed
	exec $(BIN)/paceline up $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not deploy and not triton" $(ARGS)

test-triton: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 -m triton tests/engine/cuda $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest $(SHARING_THE_CORES) -m "slow and not alone" $(ARGS) $(UNLESS_NONE_MATCH)
	$(BIN)/pytest -m "slow and alone" $(ARGS) $(UNLESS_NONE_MATCH)

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -m "not deploy" $(ARGS)

# .ci/install-deploy-programs installs what these tests run.
test-deploy: $(VENV)/.installed-dev
	PATH="$$PATH:$(CURDIR)/.tools/deploy/bin:/usr/sbin" $(BIN)/pytest -m deploy tests/deploy $(ARGS)

benchmark: $(VENV)/.installed-peers
	$(BIN)/python -m benchmarks.peers $(ARGS)

benchmark-avx2: $(VENV)/.installed-peers .tools/llama-avx2
	$(BIN)/python -m benchmarks.peers --avx2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/python scripts/generate_monitoring.py --check

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

stubs: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_stubs.py

monitoring: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_monitoring.py

$(BIN)/pip:
	$(if $(PYTHON),,$(error Paceline needs Python 3.11 or newer; name one with `make PYTHON=/path/to/python`))
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(INSTALL_INPUTS) | $(BIN)/pip
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.installed-dev: $(INSTALL_INPUTS) | $(BIN)/pip
	$(PIP_INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-peers: benchmarks/peers/requirements.txt $(VENV)/.installed
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/python -m pip install --constraint constraints.txt --requirement $<
	$(BIN)/python -m pip install --upgrade --target .tools/pace amd-pace==1.3.0 || echo "The comparison will leave PACE out."
	touch $@

# Without GGML_NATIVE, llama.cpp's x86 build uses AVX2, FMA and F16C.
.tools/llama-avx2: benchmarks/peers/requirements.txt | $(BIN)/pip
	CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF" $(BIN)/python -m pip install --no-cache-dir --no-deps --upgrade --target $@ --requirement $<
