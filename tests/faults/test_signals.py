"""SIGINT or SIGTERM to the driver."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from tests.faults.support import ENDLESS, assert_all_end, assert_shown_once, child, suggested
from tests.support import saved_epochs, wait_until

SWEEP = ("-m", "launcher=ray", "optim.lr=0.01,0.02", "sweep.fuse=off")


def signal_group(driver, number):
    """As a terminal does."""
    os.killpg(driver.pid, number)


def signal_everyone(driver, number):
    """As Slurm and systemd do."""
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def assert_stopped_cleanly(done, number, family):
    assert (done.status, done.json["status"]) == (128 + number, "interrupted"), done.err
    assert suggested(done.err, "resume") == ("resume", done.json.get("run") or done.json["sweep"])
    assert "Traceback" not in done.err
    assert_all_end(family, seconds=5)


@pytest.mark.parametrize(
    ("words", "send", "number"),
    [
        (("launcher=ray",), signal_group, signal.SIGINT),
        pytest.param(SWEEP, signal_everyone, signal.SIGTERM, marks=pytest.mark.long),
    ],
    ids=["Ctrl-C on Ray", "a sweep's job is cancelled"],
)
def test_it_stops_marks_runs_killed_and_says_how_to_resume(shell, tmp_path, words, send, number):
    driver = shell.start(*ENDLESS, *words, "--json", process_group=0)
    wait_until(lambda: saved_epochs(tmp_path / "outputs") >= 2, driver)
    family = driver.children(recursive=True)

    send(driver, number)
    done = shell.finish(driver)

    assert_stopped_cleanly(done, number, family)
    assert_shown_once(done.json)


def test_the_same_while_ray_starts(shell):
    driver = shell.start(*ENDLESS, "launcher=ray", "--json")
    child(driver, "agent")
    family = driver.children(recursive=True)

    driver.terminate()
    done = shell.finish(driver)

    assert_stopped_cleanly(done, signal.SIGTERM, family)
    assert_shown_once(done.json)


SIGNALLED_AS_RAY_ENDS = """
import os, signal, ray
from orchestrator.interrupts import install_handlers
from orchestrator.launch.session import ray_session

disconnect = ray._private.worker.disconnect
ray._private.worker.disconnect = lambda *given: (signal.raise_signal(15), disconnect(*given))
install_handlers()
try:
    with ray_session(None):
        pass
except KeyboardInterrupt:
    print("interrupted, and Ray is", "up" if ray.is_initialized() else "down", flush=True)
os._exit(0)
"""


@pytest.mark.long
def test_a_signal_does_not_leave_ray_half_shut_down():
    command = [sys.executable, "-c", SIGNALLED_AS_RAY_ENDS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "interrupted, and Ray is down" in done.stdout, done.stderr


def test_a_server_that_hangs_does_not_hold_it_up(shell, gateway):
    asked, answer = threading.Event(), threading.Event()
    gateway.relay = lambda path, send: asked.set() or (answer.wait() and None)
    patient = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "100000"}
    driver = shell.start(*ENDLESS, *gateway.words, "--json", env=patient)
    wait_until(asked.is_set, driver)
    writer = child(driver, "mlflow")

    driver.terminate()
    done = shell.finish(driver)
    answer.set()

    assert_stopped_cleanly(done, signal.SIGTERM, [writer])
    assert "did not answer" in done.err
    assert "MLflow is behind" in done.err
