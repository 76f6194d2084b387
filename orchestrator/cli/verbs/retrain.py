"""Train RUN's config, or a sweep's winner, again with fresh weights.

With sweep.seeds=N or sweep.folds=K, it trains on N fresh seeds or on K folds, as a small sweep.
"""

import argparse

from orchestrator.cli.call import Call
from orchestrator.cli.queueing import add_queue_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_queue_flag(parser)
    parser.add_argument(
        "--all-data",
        action="store_true",
        help="train on the validation data too, for as many epochs as were best",
    )


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")

    from orchestrator.api.retraining import retrain
    from orchestrator.cli.summary import train_and_summarise

    request, all_data = call.request(), call.options.all_data
    return train_and_summarise(call, lambda tell: retrain(reference, request, tell, all_data))
