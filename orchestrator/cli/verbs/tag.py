"""Add each TAG to RUN, for `runs --tag`."""

import argparse
from contextlib import suppress

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput, OrchestratorError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="take these tags away")


def run(call: Call) -> int:
    from orchestrator.api.syncing import sync_folders, tracking_target
    from orchestrator.store.tags import change_tags

    if len(call.operands) < 2:
        raise BadInput("Usage: orchestrator tag RUN TAG... A tag is one word, without '='.")
    request = call.location()
    folder = request.store().find_stored(call.operands[0])
    tags = change_tags(folder, folder.record().config, call.operands[1:], call.options.remove)
    call.say(f"{folder.id}: {' '.join(tags) or 'no tags'}")
    # A driver that is at work tells MLflow itself.
    if folder.mlflow_run and not folder.is_owned():
        try:
            target = tracking_target(folder, request)
        except BadInput as error:
            call.warn(f"MLflow gets the tags with the next `sync`. {error}")
        else:
            with suppress(OrchestratorError):  # It has warned, and named the command for later.
                sync_folders([folder], target, call.warn)
    call.emit({"run": folder.id, "tags": tags})
    return 0
