import pytest

from tests.data import files


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    files.write_all(folder)
    return folder
