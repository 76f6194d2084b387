"""Remove each RUN, a run or a sweep, from the disk and from MLflow."""

import argparse

from rich.filesize import decimal

from orchestrator.cli.call import Call
from orchestrator.cli.confirming import add_yes, confirmed
from orchestrator.errors import BadInput

_IN_MLFLOW = "MLflow's copy goes too, though a store that tracking.uri names only hides it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_yes(parser)
    parser.add_argument("--keep-mlflow", action="store_true", help="remove only the folder")


def run(call: Call) -> int:
    from orchestrator.api.listing import Listed
    from orchestrator.api.removing import remove, require_removable
    from orchestrator.api.summaries import summary_of
    from orchestrator.cli.run_list import run_row
    from orchestrator.cli.tables import print_table
    from orchestrator.store.files import size_of
    from orchestrator.store.lookup import Store

    request = call.location()
    store = request.store()
    folders = list(
        dict.fromkeys(map(store.find_stored, call.operands or call.take_operands("RUN")))
    )
    for home in {folder.output_dir or store.path for folder in folders}:
        require_removable(folders, Store(home))
    rows = []
    for folder in folders:
        try:
            row = run_row(Listed(summary_of(folder)), several_objectives=True)
        except BadInput:
            row = {"run": folder.id, "status": "damaged"}
        rows.append(row | {"on disk": decimal(size_of([folder.path]))})
    print_table(call, rows)
    kept = "MLflow keeps its copy." if call.options.keep_mlflow else _IN_MLFLOW
    removed = folders if confirmed(call, f"{kept} Remove for good?") else []
    for folder in removed:
        remove(folder, request, from_mlflow=not call.options.keep_mlflow)
        call.say(f"Removed {folder.path}")
    call.emit({"removed": [folder.id for folder in removed]})
    return 0
