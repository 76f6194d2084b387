"""Evaluate RUN's best checkpoint, on its own data or on other data."""

import argparse
import re

from orchestrator.cli.call import Call
from orchestrator.cli.verbs import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    # In Hydra's quoted text, only the backslashes before a quote are escapes.
    quoted = re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * bool(m[2]), reference)
    return train.launch(call, f"reload='{quoted}'", "eval_only=true")
