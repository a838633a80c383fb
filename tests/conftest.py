import logging
import os
import tempfile

from tests.support import gpus

gpus.hide()
# Before torch is imported: one thread, so that results compare bit for bit; and nothing in the user's own cache.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
os.environ["HF_DATASETS_OFFLINE"] = "1"  # Or `datasets` reports each load to its makers.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "true"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
_data_dir = tempfile.TemporaryDirectory(prefix="lockstep-tests-")
os.environ["LOCKSTEP_DATA_DIR"] = _data_dir.name
os.environ["HF_DATASETS_CACHE"] = f"{_data_dir.name}/datasets"

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from framework.utils.imports import heavy_imports, import_training_libraries  # noqa: E402
from tests.support import garbage, unflushed, warm_train  # noqa: E402, F401
from tests.support.processes import Command  # noqa: E402
from tests.support.server import FileServer  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True  # Two lines a saved tensor would bury a failure.


def pytest_configure(config):
    if gpus.selects_only_gpu_tests(config.option.markexpr):
        gpus.show()


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ranks"):
            item.add_marker(pytest.mark.xdist_group("ranks"))
        elif _shares_a_fixture_with_its_module(item) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))  # Or each worker would build the fixture.
        for name in ("cluster", "engine", "install", "benchmark"):
            if item.get_closest_marker(name) and f"mark.{name}" not in item.path.read_text():
                raise pytest.UsageError(f"{item.path} must spell out pytest.mark.{name}, or make will not find it.")


def _shares_a_fixture_with_its_module(item):
    return any(definitions[-1].scope == "module" for definitions in item._fixtureinfo.name2fixturedefs.values())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heavy_imports():  # Teardown's garbage collection then takes no time.
        return (yield)


def pytest_collection_finish():
    import_training_libraries()


def pytest_runtest_logfinish():
    garbage.freeze_new_imports()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, which only `pytest -m gpu` sees")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(tmp_path):
    """Start commands; whatever remains of them is killed after the test."""
    started = []

    def start_command(*arguments, env=None, folder=tmp_path):
        started.append(Command(arguments, folder, env))
        return started[-1]

    yield start_command
    for command in started:
        command.kill()


@pytest.fixture(scope="session")
def warm():
    """For `start`, in place of `train`, and `warm.python` in place of `python`. They start with torch imported."""
    return warm_train.shared()


@pytest.fixture
def server():
    with FileServer() as running:
        yield running
        running.shutdown()


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """The folder of the lab's experiment, run by one process without a break."""
    from tests.support import runs

    folder = tmp_path_factory.mktemp("reference") / "run"
    runs.train(folder)
    return folder
