import pytest

from tests.support.writers import save_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("models"))
    return folder
