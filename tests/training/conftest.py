from pathlib import Path

import pytest


@pytest.fixture
def mine(cli, without_pictures):
    """The words that make tests/training/parts.py the user's module `mine`."""
    Path("project").mkdir()
    Path("project/mine.py").write_text(Path(__file__).with_name("parts.py").read_text())
    return "--config-dir", "project", "launcher=local", "resources.cpus=1", "train.epochs=2"
