"""`sample`: text from a language model, or a grid of images from a generator."""

import io
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from orchestrator.api.destinations import write_output
from orchestrator.data.preprocessing import Sampler, Standardise
from orchestrator.data.text.vocabulary import Vocabulary
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.tasks.text_sampling import TextSampler
from orchestrator.trainables.builtin.build import data_info, load_network

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}
_MAX_PIXELS, _PIXELS_PER_BATCH = 1 << 27, 1 << 18


def load_text_sampler(checkpoint: Checkpoint) -> Sampler:
    info = data_info(checkpoint)
    if info.preprocessing.PREDICTS_TEXT:
        return info.preprocessing.answerer(load_network(checkpoint).module)
    if not isinstance(info.preprocessing, Vocabulary):
        raise BadInput(
            f"{checkpoint.path} is neither a language model nor a generator of images. "
            "`predict` applies other models."
        )
    model = load_network(checkpoint).module
    return TextSampler(model, info.preprocessing, info.input_shape[0], torch.device("cpu"))


def is_generator(checkpoint: Checkpoint) -> bool:
    """Whether it makes a grey or colour image of a vector, or of a vector and a label."""
    info = data_info(checkpoint)
    if not isinstance(info.preprocessing, Standardise):
        return False
    shape = info.shape
    parts = shape if isinstance(shape, list) and len(shape) == 2 else [shape]
    if any(part[1:] not in ((), (1, 1)) for part in parts):
        return False
    output = load_network(checkpoint).output_shape
    return isinstance(output, tuple) and len(output) == 3 and output[0] in (1, 3)


def write_image_grid(checkpoint: Checkpoint, output: Path, count: int, seed: int) -> None:
    """Outputs from -1 to 1 run from black to white. Labels take turns."""
    if output.suffix.lower() not in _FORMATS or output.is_dir():
        raise BadInput(f"--output: {output} should be a file that ends in .png or .jpg.")
    network = load_network(checkpoint)
    assert isinstance(network.output_shape, tuple)
    pixels = math.prod(network.output_shape[1:])
    if not 1 <= count <= _MAX_PIXELS // pixels:
        raise BadInput(f"A grid holds 1 to {_MAX_PIXELS // pixels:,} such images, not {count:,}.")
    images = []
    with torch.no_grad():
        for numbers in torch.arange(count).split(max(_PIXELS_PER_BATCH // pixels, 1)):
            made = network.module(_inputs(network.input_shape, numbers, seed))
            images.append(((made + 1) * 127.5).round().clamp(0, 255).byte())
    buffer = io.BytesIO()
    Image.fromarray(_grid(torch.cat(images)).numpy()).save(buffer, _FORMATS[output.suffix.lower()])
    write_output(output, buffer.getvalue())


def _inputs(shape: Shape, numbers: Tensor, seed: int) -> Any:
    """Image i depends on the seed and on i alone, so a larger grid begins with the same images."""
    if isinstance(shape, list):
        latent, label = shape
        assert isinstance(label, tuple)
        one_hot = F.one_hot(numbers % label[0], label[0]).view(-1, *label).float()
        return [_inputs(latent, numbers, seed), one_hot]
    seeds = [derive_seed(seed, f"latent {number}") for number in numbers.tolist()]
    return torch.stack(
        [torch.randn(shape, generator=torch.Generator().manual_seed(s)) for s in seeds]
    )


def _grid(images: Tensor) -> Tensor:
    """N,C,H,W to one H,W,C picture, or H,W if it is grey."""
    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    cells = torch.cat([images, images.new_zeros(-count % columns, channels, height, width)])
    rows = cells.view(-1, columns, channels, height, width).permute(0, 3, 1, 4, 2)
    return rows.reshape(-1, columns * width, channels).squeeze(2)
