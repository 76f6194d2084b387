"""Train one run (the default)."""

import argparse

from orchestrator.cli.call import Call
from orchestrator.cli.command_flags import add_command_flags
from orchestrator.cli.overview import print_config
from orchestrator.cli.queueing import add_queue_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and exit")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    add_queue_flag(parser)
    add_command_flags(parser)


def run(call: Call) -> int:
    call.take_operands()
    return launch(call)


def launch(call: Call, *extra_overrides: str) -> int:
    if call.options.cfg:
        return print_config(call, *extra_overrides)
    request = call.request(*extra_overrides)

    from orchestrator.api.sweeping import sweep
    from orchestrator.api.training import train
    from orchestrator.cli.summary import train_and_summarise

    action = sweep if call.options.multirun else train
    return train_and_summarise(call, lambda listener: action(request, listener))
