"""Serve MLflow's UI for this store, on loopback."""

import argparse
import os
import sys
import webbrowser
from contextlib import suppress

from orchestrator.cli.call import Call
from orchestrator.errors import OrchestratorError
from orchestrator.tracking.target import without_credentials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000, help="0 takes any free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run(call: Call) -> int:
    from orchestrator.api.syncing import sync

    call.take_operands()
    request = call.location()
    target = request.target()

    def announce(url: str) -> None:
        call.say(f"MLflow's UI is at {url}")
        call.emit({"url": url})
        # Without a desktop, `webbrowser` would start a text browser in this terminal.
        desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        if desktop and call.console.is_terminal and not call.options.no_browser:
            webbrowser.open(url)

    if target.is_server:
        announce(without_credentials(target.uri))
        return 0
    with suppress(OrchestratorError):  # It has warned, and what is there can still be shown.
        sync(request.store(), target, call.warn, everything=False)

    from orchestrator.tracking.ui import serve_ui

    serve_ui(target, call.options.port, announce)
    return 0
