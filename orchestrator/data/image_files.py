"""Decodes image files to one size and number of channels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Dims

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
# Pillow can also hand a file to outside programs (EPS), which must never happen.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def images_under(folder: Path) -> list[Path]:
    """Sorted, without hidden and stray files."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )


@contextmanager
def open_image(path: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInput(f"{path} is not a readable image ({error}). Replace or remove it.") from None


def read_image(path: Path, shape: Dims) -> NDArray[np.uint8]:
    """H,W,C pixels: upright, scaled to cover `shape` (C,H,W) and cropped at the centre."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    if channels not in _MODES:
        raise BadInput(f"{path}: an image file cannot fill {channels} channels. Use a .npy batch.")
    with open_image(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data and channels in (1, 3):
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(_MODES[channels])
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)
