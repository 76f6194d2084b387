"""Serves MLflow's UI on loopback, to those who have its token."""

import os
import secrets
import socket
import warnings
from collections.abc import Callable
from importlib import resources

# Before MLflow's server, which turns its defences on only if it sees what will run it.
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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


class _OwnerOnly:
    """Every user of a machine can reach its loopback. A cookie keeps the address's token."""

    def __init__(self, app: ASGIApp, port: int) -> None:
        # Browsers share cookies between ports.
        self._app, self._cookie = app, f"orchestrator-{port}"
        self.token = secrets.token_hex(24)
        # Lets one request in. It is for a browser's command line, which other users can read.
        self.ticket = secrets.token_hex(24)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{self._cookie}={self.token}; Path=/; HttpOnly; SameSite=Strict"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        request = HTTPConnection(scope)
        given = request.query_params.get("token", "")
        if _same(request.cookies.get(self._cookie, ""), self.token):
            return await self._app(scope, receive, send)
        if _same(given, self.ticket):
            self.ticket = secrets.token_hex(24)
        elif not _same(given, self.token):
            refusal = PlainTextResponse("Open the address that `orchestrator ui` printed.", 401)
            return await refusal(scope, receive, send)
        return await self._app(scope, receive, send_with_cookie)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


def serve_ui(
    target: Target, port: int, page: str | None, on_ready: Callable[[str, str], None]
) -> None:
    """Runs until interrupted.

    `on_ready` gets two addresses of `page`, or of the latest runs: one to print, and one that
    works only once.
    """
    with _listening(port) as listener:
        os.environ.update(ONLY_TRACKING)
        client = connect(target)
        if page is None:
            experiments = [experiment.experiment_id for experiment in client.search_experiments()]
            latest = client.search_runs(experiments, max_results=1) if experiments else []
            page = experiment_page(latest[0].info.experiment_id) if latest else "/"
        artifacts = (target.artifact_root or target.output_dir).as_uri()
        port = listener.getsockname()[1]
        app = _OwnerOnly(_mlflow_app(client.tracking_uri, artifacts), port)
        on_ready(*(f"http://{_HOST}:{port}/?token={t}{page[1:]}" for t in (app.token, app.ticket)))
        config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])


def _mlflow_app(store: str, artifacts: str) -> ASGIApp:
    from flask import Response, request

    with warnings.catch_warnings(action="ignore"):  # They are addressed to MLflow's authors.
        from mlflow.server import app, fastapi_app, handlers

    script = resources.files(__package__).joinpath("ui.js").read_bytes()

    @app.after_request
    def add_script(response: Response) -> Response:
        if request.path == "/" and response.status_code == 200:
            response.direct_passthrough = False
            page = response.get_data().replace(b"<head>", b"<head><script>%s</script>" % script, 1)
            response.set_data(page)
        return response

    handlers.initialize_backend_stores(store, store, artifacts)
    served: ASGIApp = fastapi_app.app
    return served


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise BadInput(f"--port: {port} cannot be used ({error}). Choose another.") from None
