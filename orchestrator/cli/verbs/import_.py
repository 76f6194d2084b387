"""Turn FILE, a Torch7, Progressive GAN or PyTorch model, into a checkpoint."""

import argparse
import re
from pathlib import Path

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--input-shape",
        type=_dims,
        action="append",
        default=[],
        metavar="3,32,32",
        help="without the batch; repeat it for several inputs",
    )
    parser.add_argument("--classes", type=Path, metavar="FILE", help="the names of the outputs")
    parser.add_argument(
        "--standardise",
        action="store_true",
        help="standardise inputs as the data that data=NAME or +exp=NAME names does",
    )
    parser.add_argument("--lod", type=float, help="a GAN's level of detail; default: the file's")


def _dims(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.strip("()[], "))
    if not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"should be sizes such as 3,32,32, found {text!r}")
    return tuple(map(int, sizes))


def run(call: Call) -> int:
    # A file's name may hold '=', and then looks like an override.
    files = [word for word in call.overrides if Path(word).is_file()]
    call.operands += files
    call.overrides = [word for word in call.overrides if word not in files]
    if not call.operands:
        raise BadInput("Usage: orchestrator import FILE --output DIR.")
    (file,) = call.take_operands("FILE")

    from orchestrator.api.importing import import_model
    from orchestrator.nets.shapes import describe, shape_to_json

    options, shapes = call.options, call.options.input_shape
    result = import_model(
        Path(file),
        options.output,
        call.request(),
        input_shape=shapes[0] if len(shapes) == 1 else shapes or None,
        classes=options.classes,
        standardise=options.standardise,
        lod=options.lod,
    )
    for warning in result.warnings:
        call.warn(f"warning: {warning}")
    networks = {}
    for name, (path, network) in result.networks.items():
        shapes = f"{describe(network.input_shape)} to {describe(network.output_shape)}"
        call.say(
            f"Wrote {path}: {result.format} {name}, {shapes}, {network.parameters:,} parameters"
        )
        networks[name] = {
            "output": str(path),
            "input_shape": shape_to_json(network.input_shape),
            "output_shape": shape_to_json(network.output_shape),
            "parameters": network.parameters,
        }
    if result.raw_inputs and len(networks) == 1:
        call.say("Inputs go in as they are. --standardise, with data=NAME, standardises them.")
    main = next(iter(networks.values()))
    call.emit({"format": result.format, **main, "networks": networks, "warnings": result.warnings})
    return 0
