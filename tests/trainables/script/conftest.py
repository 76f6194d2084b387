import shutil
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def quick(without_charts):
    pass


@pytest.fixture
def scripts(tmp_path):
    """Training scripts that know nothing of this package, in the test's folder."""
    shutil.copytree(Path(__file__).with_name("scripts"), tmp_path, dirs_exist_ok=True)


@pytest.fixture
def script(tmp_path):
    """Writes a Python script, and returns the words that run it."""

    def write(text, *arguments):
        (tmp_path / "main.py").write_text("import os, sys, time\n" + textwrap.dedent(text))
        return "--", sys.executable, "main.py", *arguments

    return write
