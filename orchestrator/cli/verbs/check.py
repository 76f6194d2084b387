"""Validate the config and the data, and print the network's layers."""

import argparse
from typing import TYPE_CHECKING, Any

from orchestrator.cli.call import Call
from orchestrator.cli.overview import print_config
from orchestrator.cli.verbs import train

if TYPE_CHECKING:
    from orchestrator.config.run import RunConfig
    from orchestrator.data.dataset import Dataset
    from orchestrator.nets.network import Network


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)


def run(call: Call) -> int:
    call.take_operands()
    if call.options.cfg:
        return print_config(call)

    from orchestrator.api.sweeping import check_sweep
    from orchestrator.api.training import check
    from orchestrator.trial.reloading import describe_reload

    design = check_sweep(call.request()) if call.options.multirun else None
    checked = design.candidates[0] if design else check(call.request())
    report: dict[str, Any] = {"parameters": None, "output_shape": None}
    if trainer := checked.config.trainer:
        call.say(f"Trainer: {trainer.target}, which builds its own models")
    else:
        report = _describe(call, checked.config, checked.network, checked.dataset)
    if design:
        listing = design.candidates[0].partial_reload
    else:
        listing = describe_reload(checked.network.module, checked.start, checked.config)
    if listing:
        call.say(f"\n{listing}")
    if design:
        report["space"] = {d.key: d.describe() for d in design.space.dimensions}
        call.say(
            f"\nSpace ({design.config.sweep.search} search; the network above is one point's):"
        )
        for key, text in report["space"].items():
            call.say(f"  {key}: {text}")
        call.say(design.faults or f"All {len(design.candidates)} checked points are valid.")
    call.emit(report)
    return 0


def _describe(
    call: Call, config: "RunConfig", network: "Network", dataset: "Dataset"
) -> dict[str, Any]:
    from orchestrator.cli.tables import table
    from orchestrator.nets.shapes import describe, shape_to_json

    source = getattr(config.data, "target", config.data.name)
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    sizes = {name: len(split) for name, split in splits.items() if split is not None}
    classes = f", {len(dataset.info.classes)} classes" if dataset.info.classes else ""
    counts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
    call.say(f"Data: {source}, {describe(network.input_shape)}{classes}; {counts}\n")
    call.console.print(
        table(
            [
                {
                    "layer": row.path,
                    "type": "  " * row.depth + row.type,
                    "output": describe(row.output_shape),
                    "parameters": f"{row.parameters:,}" if row.parameters else None,
                }
                for row in network.rows
            ]
        )
    )
    call.say(f"\n{network.parameters:,} parameters, output {describe(network.output_shape)}")
    return {
        "parameters": network.parameters,
        "input_shape": shape_to_json(network.input_shape),
        "output_shape": shape_to_json(network.output_shape),
        "examples": sizes,
        "layers": [
            {
                "path": row.path,
                "type": row.type,
                "output_shape": shape_to_json(row.output_shape),
                "parameters": row.parameters,
            }
            for row in network.rows
        ],
    }
