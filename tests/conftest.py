import os
import secrets
import signal
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from orchestrator.cli.main import main
from orchestrator.store.damage import say_again
from orchestrator.tracking.target import QUIET_MLFLOW
from orchestrator.usercode.trust import code_session
from tests.s3 import bucket, relay, s3_server  # noqa: F401
from tests.support import ROOT, Done, ProcessRunner, Runner
from tests.tracking.servers import gateway, mlflow_server, postgres  # noqa: F401

# Every package takes part, and a run and a sweep go from the command line to their results.
QUICK_FILES = (
    *("config/*", "nets/test_shapes.py", "nets/test_values.py", "test_imports.py"),
    *("data/test_arrays.py", "tables/test_table.py", "data/test_splitting.py", "data/test_text.py"),
    *("store/test_tensor_files.py", "importers/test_state_dicts.py", "surgery/test_classes.py"),
    *("training/test_arithmetic.py", "usercode/test_datasets.py", "script/test_words.py"),
    *("sweeps/test_search.py", "sweeps/test_schedulers.py", "sweeps/test_sweeps.py"),
    *("cli/*", "tracking/test_tracking.py", "promises/test_stored_*"),
)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure():
    # A shell ignores Ctrl-C for what it starts in the background, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a cross-section")
    parser.addoption("--long", action="store_true", help="also run the soak tests")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.name.startswith("test_"):
        return not any(map(collection_path.match, QUICK_FILES)) or None
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        left_out = [item for item in items if item.get_closest_marker("long")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test sees the user's cache, cluster or tracking server."""
    with mock.patch.dict(os.environ, QUIET_MLFLOW):
        os.environ["ORCHESTRATOR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
        os.environ["PYTHONPATH"] = str(ROOT)
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "ORCHESTRATOR_COMMAND", "FORCE_COLOR"):
            os.environ.pop(name, None)
        yield


@pytest.fixture(autouse=True)
def environment_restored():
    """Set up first and undone last, so that fixtures which each restore it cannot leak a value."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@pytest.fixture(autouse=True)
def user_code_deactivated():
    """Every command does this itself, but a test that calls what lies below a command does not."""
    with code_session((), trust_code=False):
        yield


class InProcessRunner(Runner):
    def __init__(self, capfd):
        self._capfd = capfd

    def __call__(self, *words):
        self._capfd.readouterr()
        say_again()
        # pytest's sys.stdout goes past descriptor 1, which is what --json redirects.
        with open(1, "w", buffering=1, closefd=False) as stdout, redirect_stdout(stdout):
            status = main([str(word) for word in words])
        return Done(status, *self._capfd.readouterr())


@pytest.fixture
def tracked_cli(tmp_path, monkeypatch, capfd):
    """The command line in this process, in an empty folder. Add launcher=local or `shared_ray`."""
    monkeypatch.chdir(tmp_path)
    return InProcessRunner(capfd)


@pytest.fixture
def cli(tracked_cli, monkeypatch):
    """The same without the MLflow writer, whose start takes longer than most tests do."""
    tracker = mock.MagicMock()
    tracker.return_value.__exit__.return_value = False
    monkeypatch.setattr("orchestrator.api.training.Tracker", tracker)
    monkeypatch.setattr("orchestrator.cli.summary.writer_started_early", nullcontext)
    return tracked_cli


@pytest.fixture
def shell(tmp_path):
    """The command line as real processes, in an empty folder."""
    runner = ProcessRunner(tmp_path)
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for a module, which `cli` and `tracked_cli` then use."""
    from orchestrator.launch.session import ray_session

    # With a token that is known, other processes can join it.
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)), ray_session(None):
        yield


@pytest.fixture(scope="session")
def outside_data():
    """The folder of public files that are not part of the project."""
    folder = os.environ.get("ORCHESTRATOR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ORCHESTRATOR_TEST_DATA names no folder of outside test files")
    return Path(folder)


@pytest.fixture
def without_charts(monkeypatch):
    """For sweeps whose report is not what is tested, since drawing takes longer than they do."""
    monkeypatch.setattr("orchestrator.sweeps.analysis.report.page.draw_charts", lambda *_: [])
    monkeypatch.setattr(
        "orchestrator.sweeps.analysis.report.page.parameter_importance", lambda *_: {}
    )


@pytest.fixture
def without_pictures(monkeypatch):
    """For many small runs in this process, since drawing takes longer than they do."""
    monkeypatch.setattr("orchestrator.training.trainer.Trainer.artifacts", lambda _: {})
