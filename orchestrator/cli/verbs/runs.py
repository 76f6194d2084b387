"""List the runs, or the leaderboard of SWEEP."""

import argparse

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="only those where it holds, such as 'val_err1<3'; can be repeated",
    )
    parser.add_argument("--tag", action="append", default=[], help="only those with this tag")
    parser.add_argument("--sort", metavar="COLUMN", help="a metric (best first) or another column")
    parser.add_argument("--reverse", action="store_true", help="the opposite order")
    parser.add_argument("--all", action="store_true", help="leave no row out in a terminal")
    parser.add_argument("--csv", action="store_true", help="print CSV, with every metric")
    parser.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")


def run(call: Call) -> int:
    from orchestrator.cli.run_list import RunList

    options = call.options
    if len(forms := [f"--{name}" for name in ("csv", "json", "watch") if vars(options)[name]]) > 1:
        raise BadInput(f"{forms[0]} and {forms[1]} each take all of standard output. Choose one.")
    operands = call.take_operands("SWEEP", optional=True)
    listing = RunList(call, operands[0] if operands else None)
    if options.watch:
        listing.watch()
    listing.print()
    return 0
