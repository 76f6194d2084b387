"""Train many runs over a search space (also -m)."""

import argparse

from orchestrator.cli.verbs import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.set_defaults(multirun=True)


run = train.run
