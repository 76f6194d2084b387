"""Validate the config and the data, try a training step, and print the layers or the commands."""

import argparse
from functools import partial
from typing import Any

from orchestrator.cli.call import Call
from orchestrator.cli.overview import print_config
from orchestrator.cli.verbs import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)


def run(call: Call) -> int:
    call.take_operands()
    if call.options.cfg:
        return print_config(call)

    from orchestrator.api.sweeping import check_sweep
    from orchestrator.api.training import check
    from orchestrator.trainables import trainable_of

    request = call.request()
    design = check_sweep(request) if call.options.multirun else None
    checked = design.candidates[0] if design else check(request)
    configs = design.first_configs if design else [checked.config].copy
    report = trainable_of(checked.config).describe(checked, configs, partial(_show, call))
    if checked.partial_reload:
        call.say(f"\n{checked.partial_reload}")
    if design:
        report["space"] = {d.key: d.describe() for d in design.space.dimensions}
        whose = "; the network above is one point's" if checked.parameters else ""
        call.say(f"\nSpace ({design.config.sweep.search} search{whose}):")
        for key, text in report["space"].items():
            call.say(f"  {key}: {text}")
        call.say(design.faults or f"All {len(design.candidates)} checked points are valid.")
    for text in filter(None, design.notices if design else [checked.config.objective.warning()]):
        call.say(text)
    call.emit(report)
    return 0


def _show(call: Call, what: str | list[dict[str, Any]]) -> None:
    from orchestrator.cli.tables import table

    if isinstance(what, str):
        call.say(what)
    else:
        call.console.print(table(what))
