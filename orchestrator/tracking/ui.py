"""Serves MLflow's UI on loopback."""

import os
import socket
import warnings
from collections.abc import Callable

# Before MLflow's server, which turns its defences on only if it sees what will run it.
import uvicorn

from orchestrator.errors import BadInput
from orchestrator.tracking.connection import connect
from orchestrator.tracking.pages import experiment_page
from orchestrator.tracking.target import Target

_HOST = "127.0.0.1"
# MLflow's background jobs start several processes, and its model catalogue is a download.
ONLY_TRACKING = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PYTHONWARNINGS": "ignore",
}
# Until a browser has stored these choices, each link leads back to the view for language-model
# traces, and a chat panel covers a quarter of the table.
_FIRST_CHOICES = (
    b"<script>localStorage['mlflow.workflowType_v1'] ??= '\"machine_learning\"';"
    b"localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] ??= 'true'</script>"
)


def serve_ui(target: Target, port: int, page: str | None, on_ready: Callable[[str], None]) -> None:
    """Runs until interrupted. `on_ready` gets the address of `page`, or of the latest runs."""
    with _listening(port) as listener:
        os.environ.update(ONLY_TRACKING)
        client = connect(target)
        if page is None:
            experiments = [experiment.experiment_id for experiment in client.search_experiments()]
            latest = client.search_runs(experiments, max_results=1) if experiments else []
            page = experiment_page(latest[0].info.experiment_id) if latest else "/"
        artifacts = (target.artifact_root or target.output_dir).as_uri()
        config = _server_config(client.tracking_uri, artifacts)
        on_ready(f"http://{_HOST}:{listener.getsockname()[1]}{page}")
        uvicorn.Server(config).run([listener])


def _server_config(store: str, artifacts: str) -> uvicorn.Config:
    from flask import Response, request

    with warnings.catch_warnings(action="ignore"):  # They are addressed to MLflow's authors.
        from mlflow.server import app, fastapi_app, handlers

    @app.after_request
    def open_on_model_training(response: Response) -> Response:
        if request.path == "/" and response.status_code == 200:
            response.direct_passthrough = False
            page = response.get_data().replace(b"<head>", b"<head>" + _FIRST_CHOICES, 1)
            response.set_data(page)
        return response

    handlers.initialize_backend_stores(store, store, artifacts)
    return uvicorn.Config(fastapi_app.app, log_level="error", timeout_graceful_shutdown=2)


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise BadInput(f"--port: {port} cannot be used ({error}). Choose another.") from None
