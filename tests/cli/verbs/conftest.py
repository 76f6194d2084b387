import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def made_up_trainers(tmp_path):
    shutil.copy(Path(__file__).with_name("made_up.py"), tmp_path)
