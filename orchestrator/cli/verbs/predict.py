"""Apply RUN's best model to --input, and write --output."""

import argparse
from pathlib import Path

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        metavar="X",
        help="a .npy batch, a table, a text file, image files or a folder of them",
    )
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="Y",
        help=".npy for the network's output, .csv for the top labels or predicted values",
    )
    parser.add_argument("--top-k", type=int, default=5, metavar="K", help="labels per row")
    parser.add_argument(
        "--extrapolate", action="store_true", help="take columns far outside training's range"
    )


def run(call: Call) -> int:
    inputs = _reclaim_other_words(call)
    (reference,) = call.take_operands("RUN")
    if call.options.top_k < 1:
        raise BadInput(f"--top-k: should be at least 1, found {call.options.top_k}.")
    checkpoint, output = call.find_model(reference), call.options.output

    from orchestrator.api.predicting import predict_to_file

    count = predict_to_file(
        checkpoint, inputs, output, call.options.top_k, call.options.extrapolate
    )
    call.say(f"Wrote {count:,} prediction(s) to {output}")
    call.emit({"examples": count, "output": str(output), "checkpoint": str(checkpoint.path)})
    return 0


def _reclaim_other_words(call: Call) -> list[Path]:
    """--input takes every word up to the next flag, and so may have taken overrides and RUN."""
    words: list[str] = call.options.input
    taken = [word for word in words[1:] if "=" in word and not Path(word).exists()]
    call.overrides += taken
    words = [word for word in words if word not in taken]
    if not call.operands and len(words) > 1:
        call.operands.append(words.pop())
    return [Path(word) for word in words]
