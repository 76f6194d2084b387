"""Serves MLflow's UI on loopback."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import QUIET_MLFLOW, Target

_HOST = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
# MLflow's background jobs start several processes, and its model catalogue is a download.
ONLY_TRACKING = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PYTHONWARNINGS": "ignore",
}


def serve_ui(target: Target, port: int, on_ready: Callable[[str], None]) -> None:
    """Runs until interrupted. `on_ready` gets the address of the latest experiment's runs."""
    port = _free_port(port)
    client = connect(target)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    latest = client.search_runs(experiments, max_results=1) if experiments else []
    page = f"/#/experiments/{latest[0].info.experiment_id}/runs" if latest else "/#/"
    page += "?workflowType=machine_learning"  # The default view is for language-model traces.
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning", "--no-serve-artifacts"]
    command += ["--default-artifact-root", (target.artifact_root or target.output_dir).as_uri()]
    # In the environment, since anyone can read a command line.
    store = {"MLFLOW_BACKEND_STORE_URI": client.tracking_uri}
    environment = os.environ | QUIET_MLFLOW | ONLY_TRACKING | store
    server = subprocess.Popen(
        command, env=environment, stdout=sys.stderr, process_group=0, preexec_fn=_end_with_parent
    )
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.1)
        if server.poll() is None:
            on_ready(f"http://{_HOST}:{port}{page}")
        raise OrchestratorError(f"MLflow's server ended with status {server.wait()}.")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _free_port(port: int) -> int:
    try:
        with socket.create_server((_HOST, port)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise BadInput(f"--port: {port} cannot be used ({error}). Choose another.") from None


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
