"""Decodes image files to one size and number of channels."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.limits import MAX_IMAGE_PIXELS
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
_IMAGES_TO_FIT_ON = 500

# The values that are black and white, in images of more than 8 bits.
Levels = list[float]


def is_image(name: str) -> bool:
    return name[0] != "." and os.path.splitext(name)[1].lower() in SUFFIXES


def images_under(folder: Path, follow_links: bool = True) -> list[Path]:
    """Sorted, without hidden and stray files. A folder that several links lead to counts once."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=follow_links):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        # A link to a folder above would bring in every other class.
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and not Path(real).is_relative_to(Path(parent, name).resolve())
        )
        found += [Path(parent, name) for name in names if is_image(name)]
    return sorted(found)


def _refuse_folder(error: OSError) -> None:
    if not error.filename.endswith("lost+found"):
        raise BadInput(f"{error.filename} cannot be read ({error.strerror}).")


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


def read_image(path: Path, shape: Dims, levels: Levels | None = None) -> NDArray[np.uint8]:
    """H,W,C pixels: upright, scaled to cover `shape` (C,H,W) and cropped at the centre."""
    from PIL import ImageOps

    channels, height, width = shape
    image = upright_image(path, channels, levels, least_side=2 * max(height, width))
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.asarray(image).reshape(height, width, channels)


def upright_image(
    path: Path, channels: int = 3, levels: Levels | None = None, least_side: int | None = None
) -> "Image":
    """With 8 bits a channel. Without `levels`, a deeper image is taken to fill 16 bits."""
    from PIL import Image, ImageOps

    if channels not in _MODES:
        raise BadInput(f"{path}: an image file cannot fill {channels} channels. Use a .npy batch.")
    with open_image(path) as opened:
        if least_side:  # A large JPEG decodes several times as fast at a fraction of its size.
            opened.draft(None, (least_side, least_side))
        if levels and (pixels := _deep_pixels(opened, path)) is not None:
            scaled = np.nan_to_num((pixels - levels[0]) / (levels[1] - levels[0])).clip(0, 1)
            image = Image.fromarray((scaled * 255).round().astype(np.uint8))
        else:
            image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its pixels are floats, with no fixed white")
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data and channels in (1, 3):
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(_MODES[channels])


def levels_of(files: list[Path]) -> Levels | None:
    """The range that the images of more than 8 bits use, if an even sample has any."""
    sample, ranges = files[:: len(files) // _IMAGES_TO_FIT_ON + 1], []
    for path in sample:
        with open_image(path) as image:
            pixels = _deep_pixels(image, path)
        if pixels is not None and len(finite := pixels[np.isfinite(pixels)]):
            # A few hot pixels must not darken all the others.
            low, high = np.quantile(finite, [0.001, 0.999], method="nearest")
            ranges.append((low, high) if low < high else (finite.min(), finite.max()))
    if not ranges:
        return None
    low, high = float(np.min(ranges)), float(np.max(ranges))
    if len(ranges) < len(sample) and low >= 0 and high > 1:
        # Beside 8-bit images, white is the top of the camera's range.
        return [0.0, float(next((2**n - 1 for n in range(8, 17, 2) if high < 2**n), high))]
    return [low, high] if low < high else [min(low, 0.0), max(high, 1.0)]


def _deep_pixels(image: "Image", path: Path) -> NDArray[np.float64] | None:
    """The upright values of an image that has just been opened, if it has more than 8 bits."""
    from PIL.ImageOps import exif_transpose

    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(exif_transpose(image), np.float64)
    if not re.search(r"RGB[AX]?;16[BLN]", str(getattr(image, "tile", [])[:1])):
        return None
    # Pillow keeps the high byte of 16-bit colour. In the other byte order, that is the low one.
    with open_image(path) as again:
        again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]  # type: ignore[attr-defined]
        high, low = (np.asarray(exif_transpose(i), np.float64)[..., :3] for i in (image, again))
    return high * 256 + low


def _swapped(layout: Any) -> Any:
    if isinstance(layout, tuple):
        return _swapped(layout[0]), *layout[1:]
    return layout[:-1] + ("L" if layout.endswith("B") else "B")
