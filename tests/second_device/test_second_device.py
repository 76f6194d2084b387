"""Every experiment, engine and verb on a simulated GPU.

The device can never leave a process again, so each file of cases runs in a pytest of its own. To
run one by hand: `scripts/test -n 0 tests/second_device/cases_graphs.py`.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("cases", sorted(p.name for p in Path(__file__).parent.glob("cases_*.py")))
def test_on_the_simulated_gpu(tmp_path, pytestconfig, cases):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += [f"--basetemp={tmp_path}/inner", f"tests/second_device/{cases}"]
    command += ["--long"] if pytestconfig.getoption("--long") else []
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d+ skipped", done.stdout), done.stdout
