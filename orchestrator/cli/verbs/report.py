"""Write SWEEP's report, one HTML page that works offline."""

import argparse
from pathlib import Path

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: in the sweep's folder"
    )


def run(call: Call) -> int:
    from orchestrator.api.results import REPORT_FILE, SweepResult
    from orchestrator.store.sweeps import SweepFolder

    (reference,) = call.take_operands("SWEEP")
    folder = call.location().store().find(reference)
    if not isinstance(folder, SweepFolder):
        raise BadInput(f"'{reference}' is not a sweep. `orchestrator runs` lists runs and sweeps.")
    path = folder.artifacts / REPORT_FILE
    if output := call.options.output:
        path = output.absolute() / REPORT_FILE if output.is_dir() else output.absolute()
    SweepResult.read(folder).write_report(path)
    call.say(f"Wrote {path}")
    call.emit({"sweep": folder.id, "report": str(path)})
    return 0
