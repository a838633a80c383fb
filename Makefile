PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The tests start Python hundreds of times, and each start would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train docs lint install engines gpu-wheels test-gpu test-all test-lowest test-lowest-base test-lowest-onnx
.PHONY: test test-slow test-models test-install test-cluster test-benchmarks test-changed-benchmarks test-engines

train: $(READY)
	$(BIN)/train config=digits $(ARGS)

# To collect every test takes a process about 10 s, so a run of one marker reads only the files that name it.
marked = -o testpaths="$(shell grep -rlw --include='test_*.py' 'mark\.$(1)' tests | sort)"
SLOW := (slow or compiler or hub)
ELSEWHERE := (cluster or engine or install)
# These compute in one process and have no tight deadline, so CI runs them beside the cluster's tests, which often wait.
MODEL_TESTS := tests/models/test_learning.py tests/models/test_libraries.py tests/optim/test_transfer.py \
	tests/tables/test_regression.py tests/devices/test_second_device.py

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup -m "not $(SLOW) and not $(ELSEWHERE)" $(ARGS)

# Huge pages spare pretrained models most of their page faults.
test-slow: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1
test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup -m "$(SLOW)" $(addprefix --ignore=,$(MODEL_TESTS)) $(ARGS)

test-models: $(READY)
	$(BIN)/pytest -o testpaths="$(MODEL_TESTS)" -m "$(SLOW)" $(ARGS)

test-cluster: $(READY)
	$(BIN)/pytest -n 3 --maxschedchunk 1 $(call marked,cluster) -m "cluster and not benchmark" $(ARGS)

test-engines: engines
	$(BIN)/pytest -n 2 --dist loadgroup $(call marked,engine) -m engine $(ARGS)

test-install: $(READY)
	$(BIN)/pytest -n 2 $(call marked,install) -m install $(ARGS)

# A whole run that passes records the tools' checksum. Commit that, and CI leaves them out until they change again.
BENCHMARKS_SUM = git ls-files -z --cached --others --exclude-standard tools/benchmarks | LC_ALL=C sort -z | xargs -0 cat | sha256sum
BENCHMARKS_PASSED := tests/cluster/benchmarks-passed.sha256
test-benchmarks: $(READY)
	$(BIN)/python -m pip install --quiet -r tools/benchmarks/requirements.txt
	$(BIN)/pytest -n 2 --maxschedchunk 1 $(call marked,benchmark) -m benchmark $(ARGS)
	$(if $(ARGS),,$(BENCHMARKS_SUM) > $(BENCHMARKS_PASSED))

test-changed-benchmarks:
	$(BENCHMARKS_SUM) | cmp --silent - $(BENCHMARKS_PASSED) || $(MAKE) test-benchmarks

test-all: test test-slow test-models test-install test-cluster test-benchmarks test-engines

# Each dependency at its lower bound, in an environment of its own. The extra `onnx` has a later torch, so it comes second.
LOWEST := .venv-lowest
LOWEST_EXTRAS := transformers timm datasets generation audio video excel remote mlflow wandb search serve
LOWEST_TESTS := tests/audio tests/config/test_compose.py tests/data/test_downloads.py tests/data/test_known_layouts.py \
	tests/data/test_processors.py tests/data/test_remote.py tests/generation/test_lora.py tests/inference/test_server.py \
	tests/inference/test_server_limits.py tests/records/test_run_folder.py tests/records/test_writing.py \
	tests/reports/test_report.py tests/shards/test_shards.py tests/sweeps/test_search.py tests/tables/test_table_files.py \
	tests/test_losses_and_metrics.py tests/trackers/test_wandb_outage.py \
	tests/trackers/test_trackers.py::test_mlflow_gets_its_experiment_by_id_names_that_stay_apart_and_no_secret \
	tests/models/test_libraries.py::test_a_timm_encoder_gives_cells_or_patches_at_any_size
define install_lowest
	$(PYTHON) -m venv $(LOWEST)
	$(BIN)/python tools/lowest_versions.py $(1) > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet -r $(LOWEST)/lowest.txt -e . \
		hypothesis 'moto[server]' openpyxl pandas pytest pytest-timeout pytest-xdist scikit-learn webdataset
endef

test-lowest:
	$(MAKE) test-lowest-base
	$(MAKE) test-lowest-onnx

test-lowest-base: $(READY)
	$(call install_lowest,$(LOWEST_EXTRAS))
	$(LOWEST)/bin/pytest -m "not hub and not ranks" $(LOWEST_TESTS) $(ARGS)

test-lowest-onnx: $(READY)
	$(call install_lowest,$(LOWEST_EXTRAS) onnx)
	$(LOWEST)/bin/pytest tests/inference/test_graph_export.py $(ARGS)

# It installs nothing: a GPU machine may have no network, and a torch of its own.
test-gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) tools/gpu_report.py $(ARGS)

# What a machine with torch may still lack, for its version of Python. antlr4 is published without a wheel.
GPU_PYTHON ?= 3.12
GPU_WHEELS = hydra-core omegaconf pydantic pydantic-core annotated-types typing-inspection typing-extensions pooch platformdirs submitit
GPU_WHEELS += trl liger-kernel datasets dill multiprocess # The peers of the races.
gpu-wheels: $(READY)
	rm -rf .whl && mkdir .whl
	$(BIN)/python -m pip freeze --exclude-editable > .whl/versions.txt
	$(BIN)/python -m pip wheel --quiet --no-deps -c .whl/versions.txt -w .whl antlr4-python3-runtime
	$(BIN)/python -m pip download --quiet --no-deps -c .whl/versions.txt -d .whl --only-binary=:all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 $(GPU_WHEELS)

# Writes docs/reference/ from the source, and builds the searchable site: open site/index.html.
docs: $(READY)
	$(BIN)/python -m tools.reference
	$(BIN)/mkdocs build --quiet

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
