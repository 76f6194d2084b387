"""Asks before anything is removed."""

import argparse
import sys

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_yes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def confirmed(call: Call, question: str) -> bool:
    if call.options.yes:
        return True
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        print(file=sys.stderr)
        raise BadInput("Nothing was removed, since nobody answered. Add --yes.")
    if not (agreed := answer.strip().lower() in ("y", "yes")):
        call.say("Nothing was removed.")
    return agreed
