"""Ray's private names stay in one file, and one that goes missing is reported."""

import re
import subprocess
import sys
import tomllib

import pytest
import ray

from orchestrator.errors import OrchestratorError
from orchestrator.launch import ray_private
from orchestrator.launch.session import ray_session
from tests.support import ROOT

PRIVATE = re.compile(r"\bray[\w.]*\._[a-z]|ray\.(air|tune)\.execution|_temp_dir=|\bRAY_[a-z]")


def sources_with(pattern):
    files = (ROOT / "orchestrator").rglob("*.py")
    return [path.name for path in files if re.search(pattern, path.read_text())]


def test_one_file_has_the_private_names_and_none_mocks():
    assert sources_with(PRIVATE) == ["ray_private.py"]
    assert sources_with(r"\bunittest\b") == []


def test_only_the_tested_ray_is_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    major, minor = map(int, ray_private.TESTED_RAY.split("."))
    assert f"ray[tune]>={major}.{minor},<{major}.{minor + 1}" in project["dependencies"]
    assert ray.__version__.startswith(f"{major}.{minor}.")


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.node.Node.start_api_server",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._raylet.AuthenticationTokenLoader",
    ],
)
def test_ray_does_not_start_without_a_name(name, monkeypatch):
    popen = ray._private.services.ConsolePopen
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.delattr(name)
    message = rf"Ray {ray.__version__} lacks .*{name.rpartition('.')[2]}.*pip install 'ray"
    with pytest.raises(OrchestratorError, match=message), ray_session(None):
        pass
    assert ray._private.services.ConsolePopen is popen


def test_tune_does_not_start_without_a_name(monkeypatch):
    monkeypatch.delattr("ray.tune.execution.class_cache.ENV_VARS_TO_PROPAGATE")
    with (
        pytest.raises(OrchestratorError, match="lacks ENV_VARS_TO_PROPAGATE"),
        ray_private.tune_patched({}, session_goes_on=False),
    ):
        pass


TERMINATED_IN_A_FINALISER = """
import pickle, signal, sys, weakref
from orchestrator.launch.tune_workers import JobWorker, _unwound_by_sigterm

signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # as in Ray's workers
import ray; ray.get_gpu_ids = list
JobWorker.setup(JobWorker.__new__(JobWorker), {"order": pickle.dumps((None, None))})

def collect():
    watched = set()
    reference = weakref.ref(watched, lambda _: signal.raise_signal(signal.SIGTERM))
    del watched

(_unwound_by_sigterm()(collect) if sys.argv[1] == "in a step" else collect)()
print("carried on")
"""


@pytest.mark.parametrize("when", ["in a step", "between steps"])
def test_a_sigterm_that_lands_in_a_finaliser_ends_the_worker_without_a_traceback(when):
    command = [sys.executable, "-c", TERMINATED_IN_A_FINALISER, when]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "")
