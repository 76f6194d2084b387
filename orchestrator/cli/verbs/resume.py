"""Continue RUN, a run or a sweep; train.epochs or sweep.trials extends it."""

import argparse

from orchestrator.cli.call import Call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")

    from orchestrator.api.resuming import resume
    from orchestrator.cli.summary import train_and_summarise

    return train_and_summarise(call, lambda listener: resume(reference, call.request(), listener))
