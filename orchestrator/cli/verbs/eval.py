"""Evaluate RUN's best checkpoint, on its own data or on other data."""

from orchestrator.cli.call import Call
from orchestrator.cli.verbs import train
from orchestrator.trees import quoted

add_arguments = train.add_arguments


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    return train.launch(call, f"reload={quoted(reference)}", "eval_only=true")
