"""Write RUN's best model for use elsewhere, with batch norms folded or frozen if asked."""

import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput
from orchestrator.features import READY_MADE_MODELS

_BY_SUFFIX: dict[str, Any] = {".onnx": "onnx", ".pt2": "pt2"}
_DONE = {
    "remap": "Remapped the classes",
    "fold": "Folded {count} batch norm(s)",
    "freeze": "Froze {count} batch norm(s)",
    "checkpoint": "Ran the new spec",
    "onnx": "Ran the file in ONNX Runtime",
    "pt2": "Ran the file",
    **dict.fromkeys(READY_MADE_MODELS, "Loaded and ran the folder"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="PATH", help="a new folder, or a file")
    add(
        "--format",
        choices=["checkpoint", "onnx", "pt2", *READY_MADE_MODELS],
        help="default: checkpoint, unless PATH ends in .onnx or .pt2",
    )
    add("--fold-bn", action="store_true", help="merge batch norms into the layers before them")
    add("--freeze-bn", action="store_true", help="make the remaining batch norms constant")
    add("--classes", type=Path, metavar="FILE", help="give scores for this list of classes")
    add("--class-map", type=Path, metavar="FILE", help="lines of OLD,NEW class names")
    add("--tolerance", type=float, default=1e-4, help="how far outputs may move; default: 1e-4")


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    options = call.options
    if not 0 <= options.tolerance < math.inf:
        raise BadInput(f"--tolerance: should be 0 or more, found {options.tolerance}.")
    checkpoint = call.find_model(reference)

    from orchestrator.api.exporting import export_model

    result = export_model(
        checkpoint,
        options.output,
        options.format or _BY_SUFFIX.get(options.output.suffix.lower(), "checkpoint"),
        fold_bn=options.fold_bn,
        freeze_bn=options.freeze_bn,
        classes=options.classes,
        class_map=options.class_map,
        tolerance=options.tolerance,
    )
    for step in result.steps:
        done = _DONE[step.operation].format(count=len(step.changed))
        call.say(f"{done}; largest difference in the outputs {step.difference:.2g}")
        for path, reason in step.kept.items():
            call.say(f"  {path} stays: {reason}")
    call.say(f"Wrote {result.output}")
    call.emit({**asdict(result), "output": str(result.output), "checkpoint": str(checkpoint.path)})
    return 0
