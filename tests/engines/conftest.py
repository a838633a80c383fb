import pytest

from tests.support.isolation import isolation


@pytest.fixture(scope="session")
def isolated(tmp_path_factory):
    with isolation(tmp_path_factory.mktemp("home")) as words:
        yield words
