"""Evaluate RUN's best checkpoint, on its own data or on other data."""

import re

from orchestrator.cli.call import Call
from orchestrator.cli.verbs import train

add_arguments = train.add_arguments


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    # In Hydra's quoted text, only the backslashes before a quote are escapes.
    quoted = re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\'" * bool(m[2]), reference)
    return train.launch(call, f"reload='{quoted}'", "eval_only=true")
