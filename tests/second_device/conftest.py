import pytest

from tests.pretrained.conftest import files, images, language, models, text  # noqa: F401


@pytest.fixture
def counts():
    """What the simulated GPU has done in this test. Only the files named cases_* may use it."""
    from tests.second_device import device

    device.install()
    device.counts.clear()
    return device.counts
