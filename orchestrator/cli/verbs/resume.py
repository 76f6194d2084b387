"""Continue RUN, a run or a sweep; train.epochs or sweep.trials extends it."""

import argparse

from orchestrator.cli.call import Call
from orchestrator.cli.queueing import add_queue_flag, run_queued


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_queue_flag(parser)
    parser.add_argument("--from-queue", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--update-code",
        action="store_true",
        help="go on with your modules as they are now, in place of the run's copy",
    )


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    if call.options.from_queue:
        return run_queued(call, reference, lambda: _resume(call, reference))
    return _resume(call, reference)


def _resume(call: Call, reference: str) -> int:
    from orchestrator.api.resuming import resume
    from orchestrator.cli.summary import train_and_summarise

    request, update = call.request(), call.options.update_code
    return train_and_summarise(call, lambda listener: resume(reference, request, listener, update))
