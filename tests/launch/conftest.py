import pytest

from tests.clusters import Cluster
from tests.launch.puppet import Puppet


@pytest.fixture(scope="package")
def head():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    """Commands join it. It has only a head without CPUs, until the test adds nodes."""
    with head.joined():
        yield head
    if added := [node for node in head.nodes[1:] if node.processes()]:
        head.remove(*added)


@pytest.fixture
def puppet(tmp_path):
    return Puppet(tmp_path)
