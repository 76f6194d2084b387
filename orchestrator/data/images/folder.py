"""`data=image_folder`: the user's labelled images, decoded into the cache at one size."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.data.cache import Allocate, Decoded, decode_in_place
from orchestrator.data.dataset import DATASETS, DataInfo
from orchestrator.data.image_files import Levels, levels_of, open_image, read_image
from orchestrator.data.images.layout import ImageOptions, labelled_images
from orchestrator.data.in_memory import InMemoryData
from orchestrator.data.limits import MAX_IMAGE_SIDE
from orchestrator.data.remarks import tell
from orchestrator.nets.shapes import Dims

_LARGEST_AUTO_SIDE = 224
_IMAGES_PER_JOB = 32
_MOST_THREADS = 8


@DATASETS.register("image_folder")
class ImageFolder(ImageOptions, InMemoryData):
    # Images become squares of this side. By default they take their commonest size.
    size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIDE)
    channels: Literal[1, 3] | None = None

    def decode(self, fitted: DataInfo | None) -> Decoded:
        found = labelled_images(self, fitted.classes if fitted else None)
        shape = self._shape(found.files["train"], fitted)
        known = getattr(fitted.preprocessing, "levels", None) if fitted else None

        def read(allocate: Allocate) -> Decoded:
            levels = known or (levels_of(found.files["train"]) if self.version > 1 else None)
            arrays: dict[str, Any] = {f"{split}_y": y for split, y in found.labels.items()}
            for split, files in found.files.items():
                name, size = f"{split}_x", (len(files), *shape[1:], shape[0])
                arrays[name] = allocate(name, size, np.uint8)
                _read_into(arrays[name], files, shape, levels)
            return Decoded(
                arrays, {"classes": found.classes} | ({"levels": levels} if levels else {})
            )

        sources = [*found.lists, *(path for paths in found.files.values() for path in paths)]
        options = self.model_dump(include={"name", "path", *ImageOptions.model_fields})
        decoded = decode_in_place((options, shape, known, found.classes), sources, read)
        if levels := decoded.notes.get("levels"):
            remark = (
                f"In images of more than 8 bits, {levels[0]:g} is black and {levels[1]:g} white."
            )
            found.remarks.append(remark)
        tell(decoded.fingerprint, "\n".join(found.remarks))
        return replace(decoded, doubts=found.doubts)

    def _shape(self, files: list[Path], fitted: DataInfo | None) -> Dims:
        if fitted and isinstance(fitted.shape, tuple) and len(fitted.shape) == 3:
            channels, height, width = fitted.shape
        else:
            channels, height, width = _commonest_shape(files[:: max(len(files) // 200, 1)])
        return self.channels or channels, self.size or height, self.size or width


def _commonest_shape(files: list[Path]) -> Dims:
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for path in files:
        with open_image(path) as image:
            turned = image.getexif().get(0x0112, 1) > 4
            sizes[image.size if turned else (image.height, image.width)] += 1
            grey &= image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    height, width = sizes.most_common(1)[0][0]
    scale = min(_LARGEST_AUTO_SIDE / max(height, width), 1)
    return 1 if grey else 3, max(round(height * scale), 1), max(round(width * scale), 1)


def _read_into(
    images: NDArray[np.uint8], files: list[Path], shape: Dims, levels: Levels | None
) -> None:
    def read_from(start: int) -> None:
        for row, path in enumerate(files[start : start + _IMAGES_PER_JOB], start):
            images[row] = read_image(path, shape, levels)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(read_from, range(0, len(files), _IMAGES_PER_JOB)))
