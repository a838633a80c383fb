PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The tests start Python hundreds of times, and each start would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow test-cluster test-engines test-install test-gpu gpu-wheels lint install engines

train: $(READY)
	$(BIN)/train config=digits $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 -m "not ranks and not cluster and not engine and not install and not compiler and not slow and not hub" $(ARGS)
	$(BIN)/pytest -m "ranks and not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup -m "(slow or compiler or hub) and not ranks" $(ARGS)
	$(BIN)/pytest -m "ranks and slow" $(ARGS)

test-cluster: $(READY)
	$(BIN)/python -m pip install --quiet -r tools/benchmarks/requirements.txt
	$(BIN)/pytest -n 3 --maxschedchunk 1 -m cluster $(ARGS)

test-engines: engines
	$(BIN)/pytest -n 2 --dist loadgroup -m engine $(ARGS)

test-install: $(READY)
	$(BIN)/pytest -n 2 -m install $(ARGS)

# It installs nothing: a GPU machine may have no network, and a torch of its own.
test-gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) tools/gpu_report.py $(ARGS)

# What a machine with torch may still lack, for its version of Python. antlr4 is published without a wheel.
GPU_PYTHON ?= 3.12
GPU_WHEELS = hydra-core omegaconf pydantic pydantic-core annotated-types typing-inspection typing-extensions pooch platformdirs submitit
gpu-wheels: $(READY)
	rm -rf .whl && mkdir .whl
	$(BIN)/python -m pip freeze --exclude-editable > .whl/versions.txt
	$(BIN)/python -m pip wheel --quiet --no-deps -c .whl/versions.txt -w .whl antlr4-python3-runtime
	$(BIN)/python -m pip download --quiet --no-deps -c .whl/versions.txt -d .whl --only-binary=:all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 $(GPU_WHEELS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

engines: $(addprefix $(VENV)/.engine-,ray deepspeed horovod) .venv-xla/.installed

.venv-xla/.installed: pyproject.toml
	tools/install-engine $(PYTHON) xla
	touch $@

$(VENV)/.engine-%: | $(READY)
	tools/install-engine $(BIN)/python $*
	touch $@

$(READY): pyproject.toml
	@echo "Installing into $(VENV). With torch, this takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
