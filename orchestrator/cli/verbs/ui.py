"""Serve MLflow's UI on loopback, and open it at RUN or at the newest sweep's trials."""

import argparse
import os
import sys
import webbrowser
from contextlib import suppress

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput, OrchestratorError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000, help="0 takes any free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run(call: Call) -> int:
    from orchestrator.api.syncing import is_tracked_at, sync, tracking_target
    from orchestrator.store.sweeps import SweepFolder
    from orchestrator.tracking.pages import page_of
    from orchestrator.tracking.target import without_credentials

    request, folder = call.location(), None
    store, target = request.store(), request.target()
    if operands := call.take_operands("RUN", optional=True):
        folder = store.find_stored(operands[0])
        if not is_tracked_at(folder, target):
            target = tracking_target(folder, request)
    else:
        with suppress(BadInput):  # There is no run yet.
            last = store.find_stored("last")
            folder = last if isinstance(last, SweepFolder) and is_tracked_at(last, target) else None

    def announce(url: str, for_browser: str | None = None) -> None:
        # Its token is the one secret that has to be shown.
        call.console.print(f"MLflow's UI is at {url}", soft_wrap=True)
        call.emit({"url": url}, masked=False)
        # Without a desktop, `webbrowser` would start a text browser in this terminal.
        desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if desktop and call.console.is_terminal and not call.options.no_browser:
            webbrowser.open(for_browser or url)

    if target.uri.startswith("databricks"):
        raise BadInput("tracking.uri: Databricks shows the runs in its workspace, as Experiments.")
    if target.is_server:
        announce(without_credentials(target.uri) + ((folder and page_of(folder)) or ""))
        return 0
    with suppress(OrchestratorError):  # It has warned, and what is there can still be shown.
        sync(store, target, call.warn, everything=False)

    from orchestrator.tracking.ui import serve_ui

    serve_ui(target, call.options.port, page_of(folder) if folder else None, announce)
    return 0
