"""Train many runs over a search space (also -m)."""

import argparse

from orchestrator.cli.call import Call
from orchestrator.cli.verbs import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.set_defaults(multirun=True)


def run(call: Call) -> int:
    return train.run(call)
