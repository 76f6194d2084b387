"""Every experiment, engine and verb on a simulated device, which counts the host's waits.

The device can never leave a process again, so the tests run in a pytest of their own.
"""

import subprocess
import sys

from tests.support import ROOT


def test_everything_runs_on_a_second_device(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += [f"--basetemp={tmp_path}/inner", "tests/second_device/cases.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
