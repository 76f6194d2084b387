"""Show how two runs differ, in config and in their best models' weights."""

import argparse
from dataclasses import asdict

from orchestrator.cli.call import Call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-bn", action="store_true", help="leave batch norms out")
    parser.add_argument(
        "--ignore-signs",
        action="store_true",
        help="ignore a channel's sign where the batch norm after it can undo it",
    )


def run(call: Call) -> int:
    a, b = map(call.find_model, call.take_operands("RUN", "RUN"))

    from orchestrator.api.diffing import diff_models
    from orchestrator.cli.tables import table
    from orchestrator.nets.shapes import describe
    from orchestrator.trees import as_text

    diff = diff_models(a, b, call.options.skip_bn, call.options.ignore_signs)
    call.say(f"a: {a.path}\nb: {b.path}\n")
    if diff.config:
        keys = [
            {"key": key, **{s: as_text(values[s]) if s in values else "(absent)" for s in "ab"}}
            for key, values in diff.config.items()
        ]
        call.console.print(table(keys))
    call.say("" if diff.config else "The configs are the same.\n")

    def both(first: str, second: str) -> str:
        return first if first == second else f"{first} / {second}"

    differing = [
        {
            "tensor": both(*(name or "(absent)" for name in row.names)),
            "shape": both(*("-" if shape is None else describe(shape) for shape in row.shapes)),
            "largest difference": row.largest,
            "relative": row.relative,
        }
        for row in diff.weights
        if row.largest != 0
    ]
    if differing:
        call.console.print(table(differing))
        call.say(f"\n{len(differing)} of {len(diff.weights)} tensors differ.")
    else:
        call.say("The weights are the same.")
    call.emit({"a": str(a.path), "b": str(b.path), **asdict(diff), "same_weights": not differing})
    return 0
