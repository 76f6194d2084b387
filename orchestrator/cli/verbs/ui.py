"""Serve MLflow's UI on loopback, and open it at RUN, or else at the newest sweep or run."""

import argparse
import os
import sys
import time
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
        with suppress(BadInput):  # `runs` names what is damaged.
            tracked = [found for found in store.top_level() if is_tracked_at(found, target)]
            sweeps = [found for found in tracked if isinstance(found, SweepFolder)]
            candidates = sweeps if sweeps or target.is_server else tracked
            folder = max(candidates, key=lambda found: found.record().created, default=None)
    # What has only just begun reaches MLflow within seconds.
    deadline = time.monotonic() + 15
    while folder and not page_of(folder) and folder.is_owned() and time.monotonic() < deadline:
        time.sleep(0.2)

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
