import pytest

from tests.data.tables import save


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(folder))
    return folder


@pytest.fixture
def table(tmp_path):
    """Saves the columns that it is given as a CSV file."""

    def write(name="table.csv", /, **columns):
        return save(tmp_path / name, [list(columns), *zip(*columns.values(), strict=True)])

    return write
