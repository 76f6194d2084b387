"""Decodes image files to one size and number of channels."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.limits import MAX_IMAGE_PIXELS
from orchestrator.data.plain_text import visible_files
from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Dims

if TYPE_CHECKING:
    from PIL.Image import Image

# HEIC cannot be read. It is here so that such photos are named, not passed over as stray files.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
}
# Pillow can also hand a file to outside programs (EPS), which must never happen.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def images_under(folder: Path) -> list[Path]:
    """Sorted, without hidden and stray files."""
    return [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]


@contextmanager
def open_image(path: Path) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BadInput(
            f"{path} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
        ) from None
    except UnidentifiedImageError:
        raise BadInput(
            f"{path} is not a readable image ({', '.join(_FORMATS)}). Convert or remove it."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise BadInput(f"{path} is not a readable image ({error}). Replace or remove it.") from None


def read_image(path: Path, shape: Dims) -> NDArray[np.uint8]:
    """H,W,C pixels: upright, scaled to cover `shape` (C,H,W) and cropped at the centre."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    if channels not in _MODES:
        raise BadInput(f"{path}: an image file cannot fill {channels} channels. Use a .npy batch.")
    with open_image(path) as opened:
        # A large JPEG decodes several times as fast at a fraction of its size.
        opened.draft(None, (2 * max(height, width),) * 2)
        image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its pixels are floats, with no fixed white")
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data and channels in (1, 3):
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(_MODES[channels])
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        return np.asarray(image).reshape(height, width, channels)
