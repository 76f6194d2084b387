"""Write text from RUN's language model, or a grid of images from its generator."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput

if TYPE_CHECKING:
    from orchestrator.store.checkpoints import Checkpoint

_LENGTH, _TEMPERATURE, _IMAGES = 500, 1.0, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="the text to go on from")
    parser.add_argument("--length", type=int, metavar="N", help=f"tokens to add ({_LENGTH})")
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help=f"lower is safer, and 0 takes the likeliest token ({_TEMPERATURE})",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(0)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="a text file, or a .png grid")
    parser.add_argument("--count", type=int, metavar="N", help=f"images in a grid ({_IMAGES})")


def run(call: Call) -> int:
    (reference,) = call.take_operands("RUN")
    for flag, least in (("length", 1), ("count", 1), ("temperature", 0), ("seed", 0)):
        value = getattr(call.options, flag)
        if value is not None and not least <= value < 2**63:
            raise BadInput(f"--{flag}: should be at least {least} and below 2^63, found {value}.")
    if call.options.output and call.options.output.is_dir():
        raise BadInput(f"--output: {call.options.output} is a folder. Name a file.")
    checkpoint = call.find_model(reference)

    from orchestrator.api.sampling import is_generator

    (_write_images if is_generator(checkpoint) else _write_text)(call, checkpoint)
    return 0


def _refuse_flags(call: Call, makes: str, *flags: str) -> None:
    for flag in flags:
        if getattr(call.options, flag) is not None:
            raise BadInput(f"--{flag}: a model that makes {makes} has no use for it.")


def _write_images(call: Call, checkpoint: "Checkpoint") -> None:
    from orchestrator.api.sampling import write_image_grid

    _refuse_flags(call, "images", "prompt", "length", "temperature")
    output, count = call.options.output, call.options.count or _IMAGES
    if output is None:
        raise BadInput("--output: this model makes images. Name a file, such as grid.png.")
    write_image_grid(checkpoint, output, count, call.options.seed)
    call.say(f"Wrote {count:,} image(s) to {output}")
    call.emit({"images": count, "output": str(output), "checkpoint": str(checkpoint.path)})


def _write_text(call: Call, checkpoint: "Checkpoint") -> None:
    from orchestrator.api.destinations import write_output
    from orchestrator.api.sampling import load_text_sampler

    options, sampler = call.options, load_text_sampler(checkpoint)
    _refuse_flags(call, "text", "count")
    prompt = options.prompt or ""
    if unknown := sampler.unknown(prompt):
        call.warn(f"--prompt: the model does not know {', '.join(map(repr, unknown))}.")
    temperature = _TEMPERATURE if options.temperature is None else options.temperature
    text = sampler.sample(prompt, options.length or _LENGTH, temperature, options.seed)
    if options.output:
        write_output(options.output, text.encode(errors="replace"))
        call.say(f"Wrote {options.output}")
    elif not options.json:
        print(text, file=call.stdout)
    call.emit({"text": text, "unknown": unknown, "checkpoint": str(checkpoint.path)})
