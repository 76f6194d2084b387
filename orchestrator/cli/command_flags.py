"""The part of the command line that says which script to run, and how to read it."""

import argparse
from typing import Any

from orchestrator.errors import BadInput


def add_command_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with a command after --")
    group.add_argument(
        "--metric",
        action="append",
        metavar="NAME=PATTERN",
        help="read NAME from the first group of a regular expression; the first is the objective",
    )
    group.add_argument(
        "--resume-with", metavar="WORDS", help="add these to the command after an interruption"
    )
    group.add_argument("--wandb", metavar="FILE", help="with -m: run a W&B sweep file, offline")


def command_values(program: list[str] | None, options: argparse.Namespace) -> list[dict[str, Any]]:
    """As overrides by dotted key, in which nothing is an interpolation."""
    from orchestrator.trees import escaped

    values: dict[str, Any] = {}
    if program is not None:
        if not program:
            raise BadInput("There is no command after `--`.")
        values["command"] = program
    for given in getattr(options, "metric", None) or ():
        name, equals, pattern = given.partition("=")
        if not equals:
            raise BadInput(
                f"--metric {given}: write NAME=PATTERN, as in " r"'val_loss=valid loss +(\S+)'."
            )
        if name in (metrics := values.setdefault("trial.metrics", {})):
            raise BadInput(f"--metric {name} is given twice. Join the patterns with (?:a|b).")
        metrics[name] = pattern
    if words := getattr(options, "resume_with", None):
        values["trial.resume_with"] = words
    # First, so that all other words override it.
    sweep = [{"trial.wandb": file}] if (file := getattr(options, "wandb", None)) else []
    if sweep and not options.multirun:
        raise BadInput("--wandb reads a sweep. Add -m.")
    return [*sweep, escaped(values)] if values else sweep
