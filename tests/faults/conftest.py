import pytest

from tests.faults.support import Pace


@pytest.fixture
def pace(tmp_path):
    return Pace(tmp_path)
