import os
import tempfile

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
from tests.support import warm_train  # noqa: E402
from tests.support.processes import Command  # noqa: E402
from tests.support.server import FileServer  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    with heavy_imports():  # Teardown's garbage collection then takes no time.
        import_training_libraries()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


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
